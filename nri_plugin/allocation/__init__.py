"""The books of who holds what, and the steps that change them. All I/O goes through `Probe`."""
