"""What else runs on a container's CPUs, and what would remove it. Only `reading.py` does I/O.

The command measures in its own process, since the daemon has no time to read every task.
"""
