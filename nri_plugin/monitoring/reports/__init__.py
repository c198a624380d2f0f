"""The daemon's answers to the commands, as they appear with `--json`. None changes the books.

They are made in slices, with no rest between: only root can ask, and is waiting.
"""
