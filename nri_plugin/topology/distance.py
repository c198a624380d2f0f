"""Distances between NUMA nodes."""


def default_distance(node: int, other: int) -> int:
    """The kernel's, for a machine whose firmware gives none."""
    return 10 if node == other else 20
