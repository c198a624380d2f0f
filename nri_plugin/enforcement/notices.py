"""The directories in which containers read their current and their coming CPUs."""

from __future__ import annotations

import logging
import shutil
from collections.abc import Iterable
from pathlib import Path

from nri_plugin.allocation.books import Books
from nri_plugin.allocation.outcome import Outcome
from nri_plugin.allocation.state import Container, Pod
from nri_plugin.config.schema import Config
from nri_plugin.enforcement.actuator import Actuator, Drift
from nri_plugin.errors import Trouble
from nri_plugin.host.notice_files import file_name, notice_directory, notices_root
from nri_plugin.placement.request import Reason, Refusal
from nri_plugin.topology.cpuset import CpuSet

log = logging.getLogger(__name__)


def mount_source(config: Config, container: Container) -> Path | None:
    """Return the directory that the container needs, if any, as the runtime names it.

    Raises a Refusal if it could not be made, since it cannot be mounted later.
    """
    if container.pod_options.notice_s is None or container.claim is None:
        return None
    directory = notice_directory(config.run_dir, container)
    if not (directory / "current").exists():
        problem = f"its files for scale-down-delay cannot be written in {config.run_dir}"
        raise Refusal(Reason.INTERNAL, problem, "kubelet will try again")
    return config.host.theirs(directory)


class Notices(Actuator):
    """The actuator that keeps the files `current` and `coming` for `scale-down-delay`."""

    def __init__(self, config: Config) -> None:
        self._run_dir, self._root = config.run_dir, notices_root(config.run_dir)
        self._trouble = Trouble()
        self._published: dict[str, dict[Path, CpuSet]] = {}
        """What each file says, by pod."""

    def start_over(self, books: Books) -> None:
        """Remove the directories of pods that have ended meanwhile."""
        uids = {file_name(uid): uid for uid, pod in books.pods.items() if pod.spec.annotations}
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
                shutil.rmtree(self._root / file_name(uid), ignore_errors=True)

    def audit(self, books: Books, pod: Pod | None) -> Iterable[Drift]:
        """Write the files that could not be written before."""
        if pod and pod.spec.annotations and self._trouble:
            self._publish(pod)
        return ()

    def _publish(self, pod: Pod) -> None:
        for container in pod.containers.values():
            if container.pod_options.notice_s is not None and (claim := container.claim):
                coming = notice.coming if (notice := claim.live_notice) else claim.target
                directory = notice_directory(self._run_dir, container)
                try:
                    self._replace(pod, directory / "coming", coming.active)
                    self._replace(pod, directory / "current", claim.grant.active)
                except OSError as error:
                    if self._trouble.begins(str(error.strerror)):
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
