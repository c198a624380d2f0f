"""The engine: every change to the books is a step, whose outcome is stored, enforced and published.

A step never awaits, so no other step, and no reader, sees the books half changed.
"""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Callable, Iterable, Mapping
from copy import copy
from typing import TypeVar

from msgspec.structs import replace

from nri_plugin.allocation import admission, lifecycle, recovery, resize
from nri_plugin.allocation.books import Books
from nri_plugin.allocation.choice import Choice
from nri_plugin.allocation.keep import set_keep
from nri_plugin.allocation.new_rules import change_rules
from nri_plugin.allocation.outcome import Outcome, conclude
from nri_plugin.allocation.probe import Probe
from nri_plugin.allocation.rules import Rules
from nri_plugin.allocation.settings import Setting
from nri_plugin.allocation.shape import PodShape
from nri_plugin.allocation.state import Container, Pod
from nri_plugin.allocation.tuning import note_unmet
from nri_plugin.allocation.workload import ContainerSpec, DeviceHints, PodSpec, ResizeRequest
from nri_plugin.config.schema import Config
from nri_plugin.enforcement.enforcer import Enforcer, Findings
from nri_plugin.enforcement.partitions import isolation_level
from nri_plugin.engine.health import Health
from nri_plugin.engine.mode import Mode, Trigger
from nri_plugin.engine.snapshot import Snapshot, container_views
from nri_plugin.errors import UserError
from nri_plugin.host.store import Store
from nri_plugin.topology.cpuset import CpuSet

Subscriber = Callable[[Outcome], None]
"""Is told of every step before the reply, so it should do no more than queue its work."""

_Result = TypeVar("_Result")

log = logging.getLogger(__name__)


class Engine:
    """Owns the books and the mode. Anyone may read `books`, but only `step` changes them."""

    def __init__(
        self, config: Config, rules: Rules, probe: Probe, store: Store, enforcer: Enforcer
    ) -> None:
        self.books = Books(rules, probe)
        self.mode = Mode.STARTING
        self.health = Health(host=enforcer.health)
        self._store, self._enforcer = store, enforcer
        self._subscribers: list[Subscriber] = []
        self._configure(config, rules)

    def subscribe(self, subscriber: Subscriber) -> None:
        self._subscribers.append(subscriber)

    def step(
        self,
        change: Callable[[Books], _Result],
        *,
        carries_updates: bool = False,
        enforce_after_reply: bool = False,
    ) -> tuple[_Result, Outcome]:
        """Apply `change` to the books; then store, enforce and publish the outcome.

        If `change` raises, as it does for a refusal, whatever it had entered by then still counts.
        A step that `carries_updates` takes those owed to the runtime, and its reply must send them.
        """
        self.books.begin_step()
        succeeded = False
        try:
            with self.books.probe.one_time_limit():
                result, succeeded = change(self.books), True
        finally:
            outcome = conclude(self.books, with_updates=carries_updates and succeeded)
            try:
                if self.mode.enforcing:
                    self._store.save(outcome.records, outcome.roots)
                    self._enforcer.enforce(self.books, outcome, after_reply=enforce_after_reply)
            finally:
                self._publish(outcome)
        return result, outcome

    async def enforced(self, limit: float) -> None:
        """Return once the kernel enforces every step so far, within about `limit` seconds."""
        await self._enforcer.barrier(limit)

    async def enforced_for(self, container: Container | None, limit: float) -> None:
        """Do as `enforced` does, and also wait for the host settings that the container asks."""
        if not (container and container.pod.spec.annotations and container.pod_options.of_host):
            await self._enforcer.barrier(limit)
            return
        deadline = asyncio.get_running_loop().time() + limit
        await self._enforcer.barrier(limit)
        await self._enforcer.settled(container.pod, deadline)
        self._note_unmet()

    def create(
        self,
        pod: PodSpec,
        spec: ContainerSpec,
        hints: Mapping[str, DeviceHints],
        shape: PodShape | None,
    ) -> tuple[Setting, Outcome]:
        """Admit a container, or raise a Refusal. The pool need not move until it starts.

        `hints` are by container name, and cover the whole pod if it is still to be planned.
        """
        return self.step(
            lambda books: admission.create(books, pod, spec, hints, shape),
            carries_updates=True,
            enforce_after_reply=True,
        )

    def resize(
        self, container: Container, asked: ResizeRequest, hints: DeviceHints
    ) -> tuple[Setting, Outcome]:
        """Accept a resize, or raise a Refusal."""
        return self.step(
            lambda books: resize.request(books, container, asked, hints), carries_updates=True
        )

    def promise(self, uid: str, choice: Choice | None) -> None:
        """Note the scheduler's choice for a pod, or its end. It grants nothing, so is no step."""
        others = {key: each for key, each in self.books.choices.items() if key != uid}
        self.books.choices = {**others, uid: choice} if choice else others

    def stop(self, container_id: str) -> Outcome:
        return self.step(lambda books: lifecycle.stop(books, container_id), carries_updates=True)[1]

    def keep(self, container: Container, cpus: CpuSet) -> None:
        """Set a container's must-keep set. Raises a Refusal, or a UserError if it would be lost."""
        before = container.claim.keep if container.claim else cpus
        self._store.mend()
        if not self._store.failing:
            self.step(lambda books: set_keep(books, container, cpus))
            if not self._store.failing:
                return
            self.step(lambda books: set_keep(books, container, before))
        raise UserError(
            f"the must-keep set is unchanged, because the state store in {self.config.run_dir} "
            "cannot be written and a restart would lose it; the daemon's log says why"
        )

    def synchronize(
        self,
        sandboxes: Iterable[PodSpec],
        containers: Iterable[ContainerSpec],
        hints: Mapping[str, DeviceHints],
    ) -> Outcome:
        """Replace the books with ones built from what the runtime runs, unless we stand by."""
        self.health.connections += 1
        if self.mode.standby:
            self.mode = self.mode.after(Trigger.SYNCHRONIZED)
            return self.step(lambda books: None)[1]
        previous, stored = self.books, self._store.stored

        def rebuild(books: Books) -> None:
            recovery.synchronize(books, sandboxes, containers, stored.pods, hints)
            recovery.carry_over(books, previous, stored.pods)
            books.find_roots(stored.roots)
            self._enforcer.start_over(books)
            self.mode = self.mode.after(Trigger.SYNCHRONIZED)

        # Until the new books are whole, nothing of them is stored or enforced.
        before, self.mode, self.books = self.mode, Mode.STARTING, previous.emptied()
        try:
            return self.step(rebuild, carries_updates=True)[1]
        except Exception:
            if self.mode is Mode.STARTING:
                self.mode, self.books = before, previous
            raise

    def disconnected(self) -> None:
        self.mode = self.mode.after(Trigger.CONNECTION_LOST)
        self._enforcer.disconnected()

    def reconfigure(self, config: Config, rules: Rules) -> None:
        """Follow a new config, or a machine that has changed."""
        self._configure(config, rules)
        self.step(lambda books: change_rules(books, rules))

    async def stand_by(self) -> None:
        """Leave the containers to kubelet's static policy. Raises Unreachable."""
        previous, self.books = self.books, self.books.emptied()
        self.mode = self.mode.after(Trigger.STATIC_POLICY_ON)
        self.step(lambda books: recovery.carry_over(books, previous, {}))
        self._enforcer.stop()
        stored = self._store.stored
        # kubelet will move these containers. What is left is for `uninstall` to put quotas back.
        bare = {uid: replace(each, claims={}, expected=False) for uid, each in stored.pods.items()}
        self._store.save(bare, stored.roots)
        # Our settings on the pods' cgroups would override the cpusets that kubelet gives.
        await self._enforcer.undo(stored, for_good=False)
        self._store.save({}, roots=frozenset())

    def take_over(self) -> None:
        """End a standby. The next Synchronize makes the engine active."""
        self.mode = self.mode.after(Trigger.STATIC_POLICY_OFF)

    def audit(self, subject: Pod | Container | None) -> Findings:
        """Read back and repair the subject's settings; for None, the node's and the store."""
        if subject is None:
            self._store.mend()
            self._note_unmet()
        return self._enforcer.audit(self.books, subject)

    def snapshot(self) -> Snapshot:
        books = self.books
        return Snapshot(
            time=books.probe.wall_time(),
            steady_time=books.probe.now(),
            mode=self.mode,
            health=copy(self.health),
            isolation=self._isolation,
            store_failing=self._store.failing,
            rules=books.rules,
            taken=books.taken,
            pool=books.pool,
            free=books.free,
            held=books.held,
            containers=container_views(books),
            holds=tuple((pod.ref(hold.name), hold.grant.cpus) for hold, pod in books.holds.items()),
            refusals=tuple(each for pod in books.pods.values() for each in pod.refused.values()),
        )

    async def close(self) -> None:
        await self._enforcer.close()
        self._store.close()

    def _configure(self, config: Config, rules: Rules) -> None:
        self.config, self._isolation = config, isolation_level(config, rules)
        self._enforcer.configure(config, rules)

    def _note_unmet(self) -> None:
        if (unmet := self._enforcer.unmet(self.books)) != self.books.unmet:
            self.step(lambda books: note_unmet(books, unmet))

    def _publish(self, outcome: Outcome) -> None:
        for subscriber in self._subscribers:
            try:
                subscriber(outcome)
            except Exception:
                log.exception("a subscriber failed")  # The decision stands all the same.
