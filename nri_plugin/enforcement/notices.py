"""The directories in which containers read their current and their coming CPUs."""

from __future__ import annotations

import hashlib
import logging
import shutil
from collections.abc import Iterable
from pathlib import Path

from nri_plugin.allocation.state import Container, Pod
from nri_plugin.topology.cpuset import CpuSet

log = logging.getLogger(__name__)


class Notices:
    def __init__(self, run_dir: Path) -> None:
        self._root = run_dir.absolute() / "notices"
        self._published: dict[str, dict[Path, CpuSet]] = {}

    def directory(self, container: Container) -> Path | None:
        """What to mount, once the container's pod has been published."""
        if container.pod_options.notice_s is None:
            return None
        directory = self._path(container)
        published = self._published.get(container.pod.spec.uid, {})
        return directory if directory / "current" in published else None

    def publish(self, pod: Pod) -> None:
        for container in pod.containers.values():
            if container.pod_options.notice_s is not None and (claim := container.claim):
                coming = notice.coming if (notice := claim.live_notice) else claim.target
                directory = self._path(container)
                try:
                    self._replace(pod, directory / "coming", coming.active)
                    self._replace(pod, directory / "current", claim.grant.active)
                except OSError as error:
                    log.error("cannot publish the CPUs of %r: %s", container.subject, error)

    def remove(self, uid: str) -> None:
        if self._published.pop(uid, None) is not None:
            shutil.rmtree(self._root / _file_name(uid), ignore_errors=True)

    def remove_all_but(self, uids: Iterable[str]) -> None:
        self._published = {uid: {} for uid in uids if (self._root / _file_name(uid)).exists()}
        wanted = set(map(_file_name, self._published))
        for directory in self._root.glob("*"):
            if directory.name not in wanted:
                shutil.rmtree(directory, ignore_errors=True)

    def _path(self, container: Container) -> Path:
        return self._root / _file_name(container.pod.spec.uid) / _file_name(container.spec.name)

    def _replace(self, pod: Pod, path: Path, cpus: CpuSet) -> None:
        published = self._published.setdefault(pod.spec.uid, {})
        if published.get(path) != cpus:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.parent.chmod(0o755)  # The container need not run as root.
            draft = path.parent.with_suffix(".new")
            draft.write_text(f"{cpus}\n")
            draft.chmod(0o644)
            draft.replace(path)
            published[path] = cpus


def _file_name(untrusted: str) -> str:
    return hashlib.sha256(untrusted.encode()).hexdigest()[:32]
