"""The file in `stateDir` that says which CPUs each container had, for after a reboot."""

from __future__ import annotations

import os
import threading
from collections.abc import Mapping
from pathlib import Path

import msgspec

from nri_plugin.allocation.records import PodRecord, decode_cpus, encode

FILE_NAME = "last-boot.json"
_WRITING = threading.Lock()
"""A write that nobody waits for any more may still be going on."""


class _File(msgspec.Struct):
    pods: dict[str, PodRecord]


def read_boot_record(state_dir: Path) -> dict[str, PodRecord]:
    """Return the pods in the file. Raises OSError, or ValueError if it is garbled."""
    try:
        data = (state_dir / FILE_NAME).read_bytes()
        return msgspec.json.decode(data, type=_File, dec_hook=decode_cpus).pods
    except FileNotFoundError:
        return {}
    except msgspec.DecodeError as error:
        raise ValueError(str(error)) from error


def write_boot_record(state_dir: Path, pods: Mapping[str, PodRecord]) -> None:
    """Replace the file, so that a power cut leaves the old one or the new. Raises OSError."""
    state_dir.mkdir(parents=True, exist_ok=True)
    draft = state_dir / f"{FILE_NAME}.new"
    with _WRITING, draft.open("wb") as file:
        file.write(encode(_File(dict(pods))))
        file.flush()
        os.fsync(file.fileno())
        draft.replace(state_dir / FILE_NAME)
