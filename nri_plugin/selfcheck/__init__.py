"""Reads back what the kernel enforces, repairs it, and notices what the runtime never reported."""
