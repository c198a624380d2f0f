"""Chooses the CPUs and memory nodes for a request, or refuses it. It does no I/O."""
