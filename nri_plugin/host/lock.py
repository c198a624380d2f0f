"""Locks on directories, by which processes on one node keep out of each other's way."""

from __future__ import annotations

import fcntl
import os
from pathlib import Path

from nri_plugin.errors import UserError


def try_lock(directory: Path, *, shared: bool = False) -> bool:
    """Lock the directory until the process ends. Return False if another process has it."""
    try:
        directory.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(directory, os.O_RDONLY)
    except OSError as error:
        raise UserError(f"cannot use {directory}: {error.strerror}; run as root") from error
    try:
        fcntl.flock(descriptor, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
    except BlockingIOError:
        os.close(descriptor)
        return False
    return True


def is_locked(directory: Path) -> bool:
    """Whether another process has locked the directory. This keeps no lock, and makes nothing."""
    try:
        descriptor = os.open(directory, os.O_RDONLY)
    except OSError:
        return False
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    finally:
        os.close(descriptor)
    return False
