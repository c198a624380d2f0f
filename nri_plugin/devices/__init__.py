"""Finds the NUMA nodes of a container's devices."""
