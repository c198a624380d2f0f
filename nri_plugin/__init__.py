"""Exclusive, topology-aligned, resizable CPUs for Kubernetes containers."""

__version__ = "0.2.0"
