"""The cluster's side: kube-scheduler's extender, and the commands that look at all nodes."""
