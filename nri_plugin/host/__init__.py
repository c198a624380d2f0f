"""Reads and writes the node: sysfs, `proc`, cgroups, systemd and the state store."""
