"""The directories in which containers read their current and their coming CPUs."""

from __future__ import annotations

import hashlib
import logging
import shutil
from pathlib import Path

from nri_plugin.allocation.books import Books
from nri_plugin.allocation.outcome import Outcome
from nri_plugin.allocation.state import Container, Pod
from nri_plugin.config.schema import Config
from nri_plugin.enforcement.actuator import Actuator
from nri_plugin.topology.cpuset import CpuSet

log = logging.getLogger(__name__)


def mount_source(config: Config, container: Container) -> Path | None:
    """Return the container's published directory, if it has one, as the runtime names it."""
    if container.pod_options.notice_s is None:
        return None
    directory = _directory(config, container)
    return config.host.theirs(directory) if (directory / "current").exists() else None


class Notices(Actuator):
    """The actuator that keeps the files `current` and `coming` for `scale-down-delay`."""

    def __init__(self, config: Config) -> None:
        self._config, self._root = config, _root(config)
        self._published: dict[str, dict[Path, CpuSet]] = {}
        """What each file says, by pod."""

    def start_over(self, books: Books) -> None:
        """Remove the directories of pods that have ended meanwhile."""
        uids = {_file_name(uid): uid for uid, pod in books.pods.items() if pod.spec.annotations}
        self._published = {}
        for directory in self._root.glob("*"):
            if directory.name in uids:
                self._published[uids[directory.name]] = {}
            else:
                shutil.rmtree(directory, ignore_errors=True)

    def follow(self, books: Books, outcome: Outcome) -> None:
        for uid in outcome.records:
            if (pod := books.pods.get(uid)) and pod.spec.annotations:
                self._publish(pod)
            elif not pod and self._published.pop(uid, None) is not None:
                shutil.rmtree(self._root / _file_name(uid), ignore_errors=True)

    def _publish(self, pod: Pod) -> None:
        for container in pod.containers.values():
            if container.pod_options.notice_s is not None and (claim := container.claim):
                coming = notice.coming if (notice := claim.live_notice) else claim.target
                directory = _directory(self._config, container)
                try:
                    self._replace(pod, directory / "coming", coming.active)
                    self._replace(pod, directory / "current", claim.grant.active)
                except OSError as error:
                    log.error("cannot publish the CPUs of %r: %s", str(container.ref), error)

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


def _root(config: Config) -> Path:
    return config.run_dir.absolute() / "notices"


def _directory(config: Config, container: Container) -> Path:
    return _root(config) / _file_name(container.pod.spec.uid) / _file_name(container.spec.name)


def _file_name(untrusted: str) -> str:
    return hashlib.sha256(untrusted.encode()).hexdigest()[:32]
