"""The control socket, on which the commands ask the daemon, and its answers."""
