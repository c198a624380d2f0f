"""Where the directories for `scale-down-delay` lie."""

from __future__ import annotations

import hashlib
from pathlib import Path

from nri_plugin.allocation.state import Container


def notices_root(run_dir: Path) -> Path:
    return run_dir.absolute() / "notices"


def notice_directory(run_dir: Path, container: Container) -> Path:
    pod, name = container.pod.spec.uid, container.spec.name
    return notices_root(run_dir) / file_name(pod) / file_name(name)


def file_name(untrusted: str) -> str:
    return hashlib.sha256(untrusted.encode()).hexdigest()[:32]
