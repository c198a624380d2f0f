"""Promises 1, 3, 4 and 5 hold after every event of any sequence."""

from dataclasses import replace
from functools import reduce

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from nri_plugin.allocation.books import adjusted, booked
from nri_plugin.allocation.conditions import ConditionType
from nri_plugin.allocation.records import PodRecord
from nri_plugin.allocation.workload import Qos
from nri_plugin.host.store import read_store
from nri_plugin.placement.request import Refusal
from nri_plugin.topology.cpuset import EMPTY, CpuSet
from nri_plugin.topology.machine import Machine
from tests.allocation.world import MI, World, rules
from tests.placement.support import grid

MACHINE = grid(sockets=2, l3s=2, cores=2)
NODES = [
    rules(MACHINE, "0"),
    rules(MACHINE, "0,8", "strict-cpu-reservation"),
    rules(MACHINE, "0,8", "full-pcpus-only", topology="single-numa-node"),
    rules(MACHINE, "0", strategy="kubelet", topology="none", isolated="7,15"),
    rules(MACHINE, "0", static_memory=True),
    rules(MACHINE, "1-2"),
]
HOTPLUG = st.sampled_from([EMPTY, EMPTY, CpuSet.of([3]), CpuSet.of([1, 9]), CpuSet.parse("10-14")])
SIZES = st.sampled_from([0.5, 1, 1, 1.5, 2, 2, 3, 4, 4, 6, 9])
MEMORY = st.sampled_from([MI, MI, 400 * MI])
INDEX = st.integers(0, 20)
ANNOTATIONS = st.sampled_from(
    [{}, {}, {}, {"scale_down_delay": "5s"}, {"exclusive": "required"}, {"exclusive": "false"}]
)


def pick(choices, index):
    return list(choices)[index % len(choices)]


class Node(RuleBasedStateMachine):
    @initialize(node=st.sampled_from(NODES))
    def boot(self, node):
        self.world = World(node)
        self.late_stops = []
        self.config, self.offline = node, EMPTY
        self.names = iter(range(10_000))
        self.ever_had = {}
        self.settled = {}
        """Where each container ran when it last had exactly the CPUs it asks for."""

    @rule(count=SIZES, memory=MEMORY, burstable=st.sampled_from([0, 0, 0, 1]), asks=ANNOTATIONS)
    def new_pod(self, count, memory, burstable, asks):
        name = f"p{next(self.names)}"
        self.world.pod(name, 100, Qos.BURSTABLE if burstable else Qos.GUARANTEED, **asks)
        self._attempt(lambda: self.world.run(name, count, memory))

    @precondition(lambda self: self.world.pods)
    @rule(pod=INDEX, name=st.sampled_from(["app", "side"]), count=SIZES)
    def new_container_or_successor(self, pod, name, count):
        key = f"{pick(self.world.pods, pod)}/{name}"
        if key not in self.world.running:
            self._attempt(lambda: self.world.run(key, count))

    @precondition(lambda self: self.world.running)
    @rule(
        which=INDEX,
        count=SIZES,
        memory=MEMORY,
        outcome=st.sampled_from(["confirmed", "confirmed", "failed", "unconfirmed"]),
    )
    def resize(self, which, count, memory, outcome):
        world, key = self.world, pick(self.world.running, which)
        before = self.settled.get(world.running[key].id)
        if self._attempt(lambda: world.resize(key, count, memory, outcome)) and outcome != "failed":
            self.settled.pop(world.running[key].id, None)
            if before and not world.down and count == int(count):
                after = world.container(key).claim.target.cpus
                assert before <= after or after <= before
                assert world.container(key).claim.keep <= after

    @precondition(lambda self: self.world.running and not self.world.down)
    @rule(which=INDEX)
    def keep_one_cpu(self, which):
        claim = self.world.container(key := pick(self.world.running, which)).claim
        if claim and (cpus := claim.grant.cpus & claim.target.cpus):
            self.world.keep(key, max(cpus))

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

    @precondition(lambda self: not self.world.down)
    @rule(seconds=st.sampled_from([6, 31]))
    def time_passes(self, seconds):
        self.world.wait(seconds)

    @rule()
    def plugin_dies(self):
        self.world.down = True

    @rule(keep_store=st.sampled_from([True, True, False]))
    def plugin_restarts(self, keep_store):
        self.world.restart(keep_store)

    @precondition(lambda self: not self.world.down)
    @rule()
    def plugin_reconnects(self):
        self.world.reconnect()

    @precondition(lambda self: not self.world.down)
    @rule(node=st.sampled_from(NODES))
    def config_is_reloaded(self, node):
        self.config = node
        self.world.reload(self._rules())

    @precondition(lambda self: not self.world.down)
    @rule(offline=HOTPLUG)
    def cpus_go_and_come(self, offline):
        self.offline = offline
        self.settled = {key: cpus for key, cpus in self.settled.items() if not cpus & offline}
        self.world.reload(self._rules())

    def _rules(self):
        online = [MACHINE.cpus[cpu] for cpu in MACHINE.online - self.offline]
        return replace(self.config, machine=Machine("", online, MACHINE.numa.values()))

    def _attempt(self, step):
        """Promise 5. An exit or a resize that the request reveals may still be entered."""
        books = self.world.books
        quiet = not any(
            c.spec.id in self.world.exited or (c.claim and c.claim.pending)
            for c in books.containers.values()
        )
        before = self._holdings()
        try:
            step()
        except Refusal:
            assert not quiet or self._holdings() == before
            return False
        return True

    def _holdings(self):
        books = self.world.books
        return books.pool, {
            (uid, name): (claim.grant, claim.keep, claim.container)
            for uid, pod in books.pods.items()
            for name, claim in PodRecord.of(pod).claims.items()
        }

    @precondition(lambda self: not self.world.down)
    @invariant()
    def exclusive_means_exclusive(self):
        world, books = self.world, self.world.books
        assert books.pool
        assert books.pool <= (books.shareable - books.taken or books.rules.machine.online)
        for key, spec in world.running.items():
            container, cpus = world.container(key), world.cpus(key)
            claim = container.claim
            own = claim.cpus if claim else EMPTY
            assert not cpus & (books.taken - own)
            if claim and claim.pending:
                continue
            earns = claim and container.pod_options.exclusive != "false" and spec.size.whole_cpus
            self._check_conditions(key, own, earns or 0)
            assert cpus == (own or books.pool)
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

    @precondition(lambda self: not self.world.down)
    @invariant()
    def new_grants_avoid_reserved_and_isolated_cpus(self):
        for key, spec in self.world.running.items():
            claim = self.world.container(key).claim
            own = claim.cpus if claim else EMPTY
            added = own - self.ever_had.get(spec.id, EMPTY)
            assert not added & (self.config.reserved | self.config.isolated)
            self.ever_had[spec.id] = self.ever_had.get(spec.id, EMPTY) | own

    @precondition(lambda self: not self.world.down)
    @invariant()
    def totals_are_the_sums_of_the_claims(self):
        books = self.world.books
        claims = [claim for pod in books.pods.values() for claim in pod.claims.values()]
        owned = [claim.cpus for claim in claims]
        assert sum(map(len, owned)) == len(CpuSet.union(owned))
        assert books.taken == CpuSet.union(claim.cpus for claim in claims if claim.container)
        assert books.held == CpuSet.union(owned) - books.taken
        used = reduce(lambda total, claim: adjusted(total, booked(claim).booking, 1), claims, {})
        assert {n: r for n, r in books.used.items() if r} == {n: r for n, r in used.items() if r}

    @precondition(lambda self: not self.world.down)
    @invariant()
    def the_store_has_everything(self):
        pods = self.world.books.pods.items()
        current = {uid: PodRecord.of(pod) for uid, pod in pods if pod.claims}
        assert read_store(self.world.run_dir).pods == current


TestPromises = Node.TestCase
TestPromises.settings = settings(max_examples=150, stateful_step_count=50)
