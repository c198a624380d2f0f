"""Promises 1, 3, 4, 5 and 8 hold after every event of any sequence, through the real engine."""

import sqlite3
from contextlib import suppress
from dataclasses import replace
from functools import partial, reduce
from unittest.mock import patch

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from nri_plugin.allocation.books import adjusted, booked
from nri_plugin.allocation.conditions import ConditionType
from nri_plugin.allocation.container_options import read_pod_options
from nri_plugin.allocation.records import PodRecord
from nri_plugin.allocation.workload import NO_HINTS, DeviceHints, Qos
from nri_plugin.errors import UserError
from nri_plugin.host.store import read_store
from nri_plugin.placement.policy import CpuOption
from nri_plugin.placement.request import Locality, Reason, Refusal, Request, Room
from nri_plugin.topology.cpuset import EMPTY, CpuSet
from nri_plugin.topology.machine import Machine
from tests.allocation.world import MI, World, cpus, rules, size
from tests.placement.brute_force import has_room
from tests.placement.support import grid

MACHINE = grid(sockets=2, l3s=2, cores=2)
NODES = [
    rules(MACHINE, "0"),
    rules(MACHINE, "0,8", "strict-cpu-reservation"),
    rules(MACHINE, "0,8", "full-pcpus-only", topology="single-numa-node"),
    rules(MACHINE, "0", strategy="kubelet", topology="none", isolated="7,15"),
    rules(MACHINE, "0", static_memory=True),
    rules(MACHINE, "0", static_memory=True, topology="single-numa-node"),
    rules(MACHINE, "1-2"),
]
HOTPLUG = st.sampled_from([EMPTY, EMPTY, cpus("3"), cpus("1,9"), cpus("10-14")])
SIZES = st.sampled_from([0.5, 1, 1, 1.5, 2, 2, 3, 4, 4, 6, 9])
MEMORY = st.sampled_from([MI, MI, 400 * MI])
INDEX = st.integers(0, 20)
ANNOTATIONS = st.sampled_from(
    [
        *[{}] * 4,
        {"scale_down_delay": "5s"},
        {"exclusive": "required"},
        {"exclusive": "false"},
        {"exclusive": "required", "scale_down_delay": "5s"},
        {"topology_policy": "restricted"},
        {"topology_policy": "none"},
        {"cpu_options": "full-pcpus-only"},
        {"cpu_options": "idle-siblings"},
        {"cpu_options": "distribute-cpus-across-numa"},
        {"near": "eth1"},
        {"retain": "false"},
        {"retain": "false", "scale_down_delay": "5s"},
    ]
)
DEVICES = st.sampled_from([None, None, None, "0", "1"])
FOR_ROOM = (Reason.NOT_ENOUGH_CPUS, Reason.NOT_ENOUGH_MEMORY, Reason.TOPOLOGY, Reason.SMT)
POD_MEMORY = 2 * MI
"""What a container without resources shows in a pod with pod-level ones."""


class OnADisk(sqlite3.Connection):
    full = False

    def execute(self, statement, *arguments):
        if self.full and statement.startswith(("REPLACE", "DELETE")):
            raise sqlite3.OperationalError("database or disk is full")
        return super().execute(statement, *arguments)


def pick(choices, index):
    return list(choices)[index % len(choices)]


def up(self):
    return not self.world.down


class Node(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        OnADisk.full = False
        self._patch = patch("sqlite3.connect", partial(sqlite3.connect, factory=OnADisk))
        self._patch.start()

    @initialize(node=st.sampled_from(NODES))
    def boot(self, node):
        self.world = World(node)
        self.config, self.offline = node, EMPTY
        self.late_stops, self.names = [], iter(range(10_000))
        self.hints, self.bare = {}, set()
        """By pod its devices, and the containers that have no resources of their own."""
        self.ever_had = {}
        self.settled = {}
        """Where each container ran when it last had exactly the CPUs it asks for."""

    def teardown(self):
        self._patch.stop()

    # Pods and containers.

    @rule(
        count=SIZES,
        memory=MEMORY,
        burstable=st.sampled_from([0, 0, 0, 1]),
        asks=ANNOTATIONS,
        device=DEVICES,
    )
    def new_pod(self, count, memory, burstable, asks, device):
        name = f"p{next(self.names)}"
        self.world.pod(name, 100, Qos.BURSTABLE if burstable else Qos.GUARANTEED, **asks)
        device = "1" if "near" in asks else device
        hints = DeviceHints((Locality("nic", cpus(device)),)) if device else NO_HINTS
        self.hints[name] = hints
        refusal = self._attempt(lambda: self.world.run(name, count, memory, hints=hints))
        if refusal and refusal.reason in FOR_ROOM:
            self._check_there_was_no_room(name, count, memory)

    @rule(
        total=st.sampled_from([2, 4, 6]),
        own=st.permutations([None, None, 1, 0.5]).map(lambda sizes: sizes[:3]),
        asks=ANNOTATIONS,
    )
    def new_pod_with_pod_level_resources(self, total, own, asks):
        name = f"p{next(self.names)}"
        self.world.totals[name] = total * 1000
        self.world.pod(name, total, **asks)
        for number, count in enumerate(own):
            self._start_in_pod_level(f"{name}/c{number}", count)

    def _start_in_pod_level(self, key, count):
        total = self.world.totals[key.partition("/")[0]] / 1000
        if count is None:
            self.bare.add(key)
        self._attempt(lambda: self.world.run(key, count or total, MI if count else POD_MEMORY))

    @precondition(lambda self: self.world.pods)
    @rule(pod=INDEX, name=st.sampled_from(["app", "side"]), count=SIZES, memory=MEMORY)
    def new_container_or_successor(self, pod, name, count, memory):
        world, uid = self.world, pick(self.world.pods, pod)
        if (key := f"{uid}/{name}") in world.running:
            return
        if uid in world.totals:
            self._start_in_pod_level(key, None)  # As `kubectl debug` does.
        else:
            self._attempt(lambda: world.run(key, count, memory, hints=self.hints[uid]))

    @precondition(lambda self: self._ordinary())
    @rule(
        which=INDEX,
        count=SIZES,
        memory=MEMORY,
        outcome=st.sampled_from(["confirmed", "confirmed", "failed", "unconfirmed"]),
    )
    def resize(self, which, count, memory, outcome):
        self._resize(pick(self._ordinary(), which), count, memory, outcome)

    @precondition(lambda self: self.world.totals.keys() & self.world.pods.keys())
    @rule(pod=INDEX, more=st.sampled_from([1, 2]))
    def grow_pod_level_resources(self, pod, more):
        world = self.world
        uid = pick(sorted(world.totals.keys() & world.pods.keys()), pod)
        world.totals[uid] += 1000 * more
        keys = [key for key in world.running if key.startswith(f"{uid}/") and key in self.bare]
        if keys:
            world.quotas[world.pods[uid].cgroup] = world.totals[uid] * 100
        for key in keys:
            self._resize(key, world.totals[uid] // 1000, POD_MEMORY, "confirmed", bare=True)

    def _may_move(self, key):
        return "nri-cpuset/retain" in self.world.pods[key.partition("/")[0]].annotations

    def _ordinary(self):
        return [key for key in self.world.running if key.partition("/")[0] not in self.world.totals]

    def _resize(self, key, count, memory, outcome, bare=False):
        world = self.world
        before = self.settled.get(world.running[key].id)
        refusal = self._attempt(lambda: world.resize(key, count, memory, outcome, bare))
        if not refusal and outcome != "failed":
            self.settled.pop(world.running[key].id, None)
            if before and not world.down and count == int(count):
                after = world.container(key).claim.target.cpus
                assert before <= after or after <= before or self._may_move(key)
                assert world.container(key).claim.keep <= after

    @precondition(lambda self: self.world.running and up(self))
    @rule(which=INDEX)
    def keep_one_cpu(self, which):
        claim = self.world.container(key := pick(self.world.running, which)).claim
        if claim and (owned := claim.grant.cpus & claim.target.cpus):
            before, wanted = claim.keep, CpuSet.of([max(owned)])
            try:
                self.world.keep(key, wanted)
            except UserError:
                assert (OnADisk.full, claim.keep) == (True, before)
            else:
                assert not self.world.store.failing

    @precondition(lambda self: self.world.running)
    @rule(which=INDEX, told=st.booleans())
    def crash(self, which, told):
        self.late_stops.append(self.world.exit(pick(self.world.running, which)))
        if told:
            self.world.report_stop(self.late_stops[-1])

    @precondition(lambda self: self.late_stops)
    @rule(which=INDEX)
    def stop_arrives_late_or_again(self, which):
        self.world.report_stop(pick(self.late_stops, which))

    @precondition(lambda self: self.world.pods)
    @rule(pod=INDEX)
    def delete_pod(self, pod):
        self.world.delete(pick(self.world.pods, pod))

    # The daemon and its node.

    @precondition(up)
    @rule(seconds=st.sampled_from([6, 31]))
    def time_passes(self, seconds):
        self.world.wait(seconds)
        self.world.store.mend()

    @precondition(up)
    @rule(seconds=st.sampled_from([120, -3600]))
    def the_wall_clock_steps(self, seconds):
        self.world.wait(0)
        before = self._holdings(), self._deadlines()
        self.world.wall_offset += seconds
        self.world.wait(0)
        assert (self._holdings(), self._deadlines()) == before

    @rule()
    def plugin_dies(self):
        self.world.down = True

    @rule(keep_store=st.sampled_from([True, True, False]))
    def plugin_restarts(self, keep_store):
        self.world.restart(keep_store)

    @precondition(up)
    @rule()
    def plugin_reconnects(self):
        self.world.reconnect()

    @precondition(up)
    @rule(node=st.sampled_from(NODES))
    def config_is_reloaded(self, node):
        self.config = node
        self.world.reload(self._rules())

    @precondition(up)
    @rule(offline=HOTPLUG)
    def cpus_go_and_come(self, offline):
        self.offline = offline
        self.settled = {key: own for key, own in self.settled.items() if not own & offline}
        self.world.reload(self._rules())

    @rule(full=st.sampled_from([True, False, False]))
    def the_disk_fills_or_empties(self, full):
        OnADisk.full = full

    @precondition(lambda self: up(self) and self._ordinary())
    @rule(order=st.randoms(use_true_random=False))
    def node_reboots(self, order):
        """Whatever the order, a container that had its size and still may gets the same CPUs."""
        world = self.world
        self.the_disk_fills_or_empties(full=False)
        world.wait(31)
        sizes = {key: world.running[key].size for key in self._ordinary()}
        before = {key: world.container(key).grant.cpus for key in sizes}
        whole = not any(map(world.conditions, world.running))
        world.reboot()
        for key in order.sample(sorted(sizes), len(sizes)):
            hints = self.hints[key.partition("/")[0]]
            with suppress(Refusal):
                world.run(key, sizes[key].millicpus / 1000, sizes[key].memory, hints=hints)
            if whole and key in world.running and self._is_lenient(key):
                assert world.container(key).grant.cpus == before[key]
            whole = whole and key in world.running
            whole = whole and world.container(key).grant.cpus == before[key]

    def _is_lenient(self, key):
        policy = self.world.container(key).policy
        return not (policy.topology.strict or policy.options or self.config.isolated)

    def _rules(self):
        online = [MACHINE.cpus[cpu] for cpu in MACHINE.online - self.offline]
        return replace(self.config, machine=Machine("", online, MACHINE.numa.values()))

    # What has to hold.

    def _attempt(self, step):
        """Promise 5. An exit, a resize or a wrong guess that the request reveals is entered."""
        books = self.world.books
        quiet = not any(
            c.spec.id in self.world.exited
            or (c.claim and (c.claim.pending or c.pod.spec.uid in self.world.totals))
            for c in books.containers.values()
        )
        before = self._holdings()
        try:
            step()
        except Refusal as refusal:
            assert not quiet or self._holdings() == before
            return refusal
        return None

    def _check_there_was_no_room(self, name, count, memory):
        books = self.world.books
        policy, node = self._policy_of(name), books.rules
        taken = CpuSet.union(c.claim.cpus for c in books.containers.values() if c.claim)
        shared = node.machine.online - node.isolated - taken
        if CpuOption.STRICT_RESERVATION in policy.options:
            shared -= node.reserved
        free = node.machine.online - node.reserved - taken
        room = Room(free, node.reserved, node.isolated, shared, node.capacity, books.used)
        exclusive = size(count).whole_cpus
        if self.world.pods[name].annotations.get("nri-cpuset/exclusive") == "false":
            exclusive = 0
        request = Request(exclusive, memory, localities=self.hints[name].localities)
        assert not has_room(node.machine, request, room, policy)

    def _policy_of(self, name):
        return read_pod_options(
            self.world.pods[name].annotations, "app", self.world.books.rules
        ).policy

    def _holdings(self):
        books = self.world.books
        claims = (
            claim
            for pod in (*books.pods.values(), *books.expected.values())
            for claim in pod.claims.values()
        )
        return books.pool, {claim: (claim.grant, claim.keep, claim.container) for claim in claims}

    def _deadlines(self):
        claims = (each.claim for each in self.world.books.containers.values() if each.claim)
        return {claim: claim.live_notice.deadline for claim in claims if claim.live_notice}

    @precondition(up)
    @invariant()
    def exclusive_means_exclusive(self):
        world, books = self.world, self.world.books
        assert books.pool
        if books.pool & books.taken:
            assert books.taken == books.rules.machine.online
            assert all(
                ConditionType.NO_SHARED_POOL in world.conditions(key)
                for key in world.running
                if world.container(key).grant.cpus
            )
            return
        assert books.pool <= (books.shareable - books.taken or books.rules.machine.online)
        for key, spec in world.running.items():
            container, runs_on = world.container(key), world.cpus(key)
            claim = container.claim
            own = claim.cpus if claim else EMPTY
            assert not runs_on & (books.taken - own)
            if claim and claim.pending:
                continue
            assert runs_on == (container.grant.active or books.pool)
            if key in self.bare:
                continue
            earns = claim and container.pod_options.exclusive != "false" and spec.size.whole_cpus
            self._check_conditions(key, own, earns or 0)
            if container.pod.spec.uid not in world.totals:
                assert not (own and world.throttled(key))
            if own and len(own) == earns:
                # Promise 4.
                assert self.settled.setdefault(spec.id, own) == own
        for pod in world.pods.values():
            assert not world.effective(pod.cgroup) & books.taken - books.pods[pod.uid].cpus

    def _check_conditions(self, key, own, earns):
        """A condition is reported for exactly as long as it is true."""
        container = self.world.container(key)
        required = container.claim and container.pod_options.exclusive == "required"
        true = {
            ConditionType.WRONG_SIZE: len(own) != earns or (required and not earns),
            ConditionType.RESERVED_CPU: bool(own & self.config.reserved),
        }
        assert set(self.world.conditions(key)) == {each for each in true if true[each]}

    @precondition(up)
    @invariant()
    def no_pod_has_more_than_it_asked_for(self):
        """Promise 8."""
        world, by_pod = self.world, {}
        for key, spec in world.running.items():
            claim = world.container(key).claim
            if claim and not (claim.pending or claim.live_notice):
                assert 1000 * len(claim.cpus) <= spec.size.millicpus
                assert claim.cpus or world.throttled(key)
                by_pod.setdefault(key.partition("/")[0], []).append((key, claim))
        for uid, total in world.totals.items():
            claims = by_pod.get(uid, [])
            assert 1000 * sum(len(claim.cpus) for _, claim in claims) <= total
            if len(claims) > 1 and any(key in self.bare for key, _ in claims):
                assert 0 < world.quotas[world.pods[uid].cgroup] <= total * 100

    @precondition(up)
    @invariant()
    def new_grants_avoid_reserved_and_isolated_cpus(self):
        for key, spec in self.world.running.items():
            claim = self.world.container(key).claim
            own = claim.cpus if claim else EMPTY
            added = own - self.ever_had.get(spec.id, EMPTY)
            assert not added & (self.config.reserved | self.config.isolated)
            self.ever_had[spec.id] = self.ever_had.get(spec.id, EMPTY) | own

    @precondition(up)
    @invariant()
    def totals_are_the_sums_of_the_claims(self):
        books = self.world.books
        pods = (*books.pods.values(), *books.expected.values())
        claims = [claim for pod in pods for claim in pod.claims.values()]
        owned = [claim.cpus for claim in claims]
        assert sum(map(len, owned)) == len(CpuSet.union(owned))
        assert books.taken == CpuSet.union(claim.cpus for claim in claims if claim.container)
        assert books.held == CpuSet.union(owned) - books.taken
        used = reduce(lambda total, claim: adjusted(total, booked(claim).booking, 1), claims, {})
        assert {n: r for n, r in books.used.items() if r} == {n: r for n, r in used.items() if r}

    @precondition(up)
    @invariant()
    def memory_is_bound_as_the_books_say(self):
        for key, spec in self.world.running.items():
            claim = self.world.container(key).claim
            if claim and not (claim.pending or claim.container in self.world.books.outdated):
                assert spec.mems == claim.grant.mems

    @precondition(up)
    @invariant()
    def no_container_has_more_memory_booked_than_it_asked_for(self):
        for key, spec in self.world.running.items():
            claim = self.world.container(key).claim
            if claim and not claim.pending:
                assert sum(each.memory for each in claim.grant.booking.values()) <= spec.size.memory

    @precondition(lambda self: up(self) and not self.world.store.failing)
    @invariant()
    def the_store_has_everything(self):
        books = self.world.books
        current = {uid: PodRecord.of(p) for uid, p in books.pods.items() if p.claims or p.inits}
        current |= {uid: PodRecord.of(pod, expected=True) for uid, pod in books.expected.items()}
        assert read_store(self.world.run_dir).pods == current


TestPromises = Node.TestCase
TestPromises.settings = settings(max_examples=200, stateful_step_count=50)
