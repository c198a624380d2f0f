"""How the node's kubelet, containerd and systemd are set up. It changes nothing."""
