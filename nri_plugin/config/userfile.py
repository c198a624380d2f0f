"""Reading files that a user names."""

from __future__ import annotations

from pathlib import Path

from nri_plugin.errors import UserError


def is_absent(path: Path) -> bool:
    """Say whether `path` surely does not exist. A hidden file is not absent."""
    try:
        path.lstat()
    except OSError as error:
        return isinstance(error, FileNotFoundError | NotADirectoryError)
    return False


def read_bounded(path: Path, limit: int) -> bytes:
    """Read a whole file, which may be a pipe, but never far past `limit` bytes."""
    try:
        with path.open("rb") as file:
            data = file.read(limit + 1)
    except PermissionError as error:
        raise UserError(f"cannot read {path}: permission denied; try it as root") from error
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}") from error
    if len(data) > limit:
        raise UserError(f"{path} is larger than the limit of {limit >> 20} MiB")
    return data
