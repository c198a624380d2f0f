"""Talks to Kubernetes: kubelet's PodResources API, and our own copy of it."""
