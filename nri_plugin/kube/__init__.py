"""Talks to Kubernetes: the API server, kubelet's PodResources API, and our own copy of that."""

FIELD_MANAGER = "nri-cpuset"
"""The name under which the API server records our writes."""
