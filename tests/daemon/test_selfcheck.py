import asyncio
import itertools
from dataclasses import replace

import pytest

from nri_plugin.allocation.state import Pod
from nri_plugin.allocation.workload import Qos
from nri_plugin.daemon.selfcheck import SelfCheck
from nri_plugin.enforcement.enforcer import Findings
from nri_plugin.simulation.manifest import make_pod
from nri_plugin.simulation.plugin_port import NriEvent
from nri_plugin.topology.cpuset import EMPTY
from tests.allocation.world import M16, World, cpus
from tests.daemon.support import metric, wait_until, with_prelude


@pytest.fixture
def hurried(make_node):
    """A node whose self-check does not wait between its rounds."""
    node = make_node(start=False)
    with_prelude(node, "from nri_plugin.daemon import selfcheck; selfcheck.INTERVAL_S = 0.01")
    return node


def wait_for_rounds(node, count, meanwhile=lambda: None):
    seen = set()

    def enough():
        meanwhile()
        seen.add(metric(node, "last_self_check_timestamp_seconds"))
        return len(seen) > count

    wait_until(enough)


def test_drift_is_noticed_counted_and_repaired(node):
    pod, shared = node.run(make_pod("db", 2)), node.run(make_pod("b", 1, Qos.BURSTABLE))
    before = pod.cpus()
    node.cgroups.write(node.cgroups.qos_cgroup(Qos.BURSTABLE), "cpuset.cpus", "")
    node.cgroups.write(shared.containers["app"].cgroup, "cpuset.cpus", "0")
    node.cgroups.write(pod.containers["app"].cgroup, "cpuset.cpus", before.lowest)
    node.cgroups.set_quota(pod.cgroup, 200_000)
    wait_until(lambda: metric(node, "drift_repairs_total") == 4)
    assert (pod.cpus(), shared.cpus(), pod.quota()) == (before, M16.online - before, None)
    wait_until(lambda: metric(node, "overlapping_cpus") == 0)


def test_something_that_keeps_undoing_a_setting_is_named_once(node):
    node.run(make_pod("db", 2))
    qos = node.cgroups.qos_cgroup(Qos.BEST_EFFORT)
    for _ in range(4):
        node.cgroups.write(qos, "cpuset.cpus", M16.online)
        wait_until(lambda: node.cgroups.effective_cpus(qos) != M16.online)
    assert metric(node, "overlapping_cpus") == 2
    node.daemon.stop()
    assert node.daemon.log.count(f"keeps undoing our setting on the cgroup {qos}") == 1


def test_unreported_creations_and_removals_are_noticed(node):
    crashed, deleted = node.run(make_pod("crashed", 2)), node.run(make_pod("deleted", 2))
    with node.runtime.withholding(*NriEvent):
        crashed.stop_container()
        deleted.delete()
    wait_until(lambda: node.shared_cpus() == M16.online)
    assert node.port.sessions == 1
    with node.runtime.withholding(*NriEvent):
        missed = node.run(make_pod("missed", 2))
    wait_until(lambda: node.port.sessions == 2)
    assert missed.cpus() == M16.online - node.shared_cpus()
    assert metric(node, "allocation_events_total", 'event="pinned_late"') == 1


@pytest.mark.parametrize("weight", [1, pytest.param(100, id="before runc sets its weight")])
def test_a_sandbox_that_is_slow_to_start_causes_no_reconnection(node, weight):
    with node.runtime.withholding(NriEvent.RunPodSandbox):
        pod = node.add(make_pod("slow", 2))
    node.cgroups.write(pod.sandbox.pause_cgroup, "cpu.weight", weight)
    wait_for_rounds(node, 3)
    assert (node.port.sessions, node.port.connected) == (1, True)


def test_a_missed_creation_is_made_good_before_the_start(node):
    with node.runtime.withholding(NriEvent.CreateContainer):
        pod = node.run(make_pod("db", 2))
    assert (len(pod.cpus()), pod.quota(), node.port.sessions) == (2, None, 1)


def test_qos_cgroups_that_appear_later_get_the_pool(make_node):
    node = make_node(M16, {"isolatedCPUs": "8-15"}, start=False)
    root = node.cgroups.root / node.cgroups.qos_cgroup(Qos.GUARANTEED)
    root.rename(node.directory / "later")
    node.daemon.start()
    (node.directory / "later").rename(root)
    wait_until(lambda: len(node.shared_cpus()) == 8)
    assert metric(node, "drift_repairs_total") == 0


def test_a_cpuset_above_all_pods_is_widened(node):
    pod = node.run(make_pod("db", 2))
    before = pod.cpus()
    node.cgroups.write(node.cgroups.qos_cgroup(Qos.GUARANTEED), "cpuset.cpus", M16.online - before)
    wait_until(lambda: pod.cpus() == before)


def test_a_cgroup_that_was_never_there_or_never_populated_is_no_sign_of_an_exit(make_node):
    node = make_node(start=False)
    gvisor, kata = node.run(make_pod("gvisor", 2)), node.run(make_pod("kata", 2))
    node.cgroups.write(gvisor.containers["app"].cgroup, "cgroup.events", "populated 0")
    node.cgroups.remove(kata.containers["app"].cgroup)
    node.daemon.start()
    wait_until(lambda: metric(node, "last_self_check_timestamp_seconds"))
    assert metric(node, "exclusive_cpus") == 4


def test_a_pool_that_has_gone_offline_shows_as_an_overlap(hurried):
    pod, shared = hurried.run(make_pod("db", 14)), hurried.run(make_pod("b", 1, Qos.BURSTABLE))
    pool = shared.cpus()
    hurried.host.take_offline(pool)
    wait_until(lambda: "CPUs " + str(pod.cpus()) + " on" in hurried.daemon.log)
    wait_for_rounds(hurried, 3)
    assert (shared.cpus(), metric(hurried, "overlapping_cpus")) == (pod.cpus(), 14)
    assert hurried.daemon.log.count("can meet others") == 1
    hurried.host.bring_online(pool)
    wait_until(lambda: metric(hurried, "overlapping_cpus") == 0)


def test_a_cpuset_outside_its_ancestors_shows_as_an_overlap_and_no_ancestor_is_widened(make_node):
    node = make_node(cgroup_root="/kubelet")
    pod = node.run(make_pod("db", 2))
    rest = M16.online - pod.cpus()
    node.cgroups.confine_cgroup_root(rest)
    wait_until(lambda: metric(node, "last_self_check_timestamp_seconds"))
    wait_for_rounds(node, 1)
    # Unless it has been given other CPUs by now, it runs on all of those.
    wait_until(lambda: metric(node, "overlapping_cpus") == len(pod.cpus() & node.shared_cpus()))
    assert node.cgroups.read("kubelet.slice", "cpuset.cpus") == str(rest)


def test_a_child_of_the_root_with_pods_of_its_own_is_judged_but_not_widened(hurried):
    pod, cgroups = hurried.run(make_pod("db", 2)), hurried.cgroups
    system = "kubepods.slice/kubepods-system.slice"
    cgroups.write(system, "cpuset.cpus", "0")
    cgroups.pod_cgroup = lambda _qos, _uid: f"{system}/{inner}.slice/{inner}-poda.slice"
    inner = "kubepods-system-burstable"
    cgroups.write(f"{system}/{inner}.slice", "cpuset.cpus", "")
    agent = hurried.run(make_pod("agent", 1, Qos.BURSTABLE))
    wait_for_rounds(hurried, 5)
    assert (agent.cpus(), metric(hurried, "overlapping_cpus")) == (cpus("0"), 0)
    assert hurried.port.sessions == 1
    cgroups.write(system, "cpuset.cpus", M16.online)
    wait_until(lambda: metric(hurried, "overlapping_cpus") == len(pod.cpus()))


def test_the_quota_that_kubelet_puts_back_for_a_refused_resize_is_lifted_without_blame(hurried):
    pod = hurried.run(make_pod("db", 2))
    assert not pod.resize(cpus=16)
    for _ in range(4):
        # A self-check falls between kubelet's write and the runtime's request.
        hurried.cgroups.set_quota(pod.cgroup, 1_600_000)
        wait_until(lambda: pod.quota() is None)
        wait_for_rounds(hurried, 2)
        assert not pod.apply()
    assert metric(hurried, "drift_repairs_total") == 0


def test_a_pod_that_keeps_making_cgroups_causes_one_reconnection(hurried):
    pod, names = hurried.run(make_pod("privileged", 2)), itertools.count()

    def make_cgroup():
        hurried.cgroups.write(f"{pod.cgroup}/own{next(names)}", "cgroup.events", "populated 1")

    make_cgroup()
    wait_until(lambda: hurried.port.sessions == 2)
    wait_for_rounds(hurried, 100, make_cgroup)
    assert hurried.port.sessions == 2
    with hurried.runtime.withholding(*NriEvent):
        missed = hurried.run(make_pod("missed", 2))
    wait_until(lambda: len(missed.cpus()) == 2)


def test_a_round_gives_way_between_the_containers_of_one_pod(monkeypatch, tmp_path):
    world, turns, audited_in = World(), [], []
    world.pod("many", 5)
    for number in range(50):
        world.run(f"many/shared-{number}", 0.1)
    world.engine.config = replace(world.config, host_root=tmp_path)
    world.engine.audit = lambda _: audited_in.append(len(turns)) or Findings([], EMPTY)
    monkeypatch.setattr("nri_plugin.pacing.SLICE_S", -1)

    async def reply_meanwhile():
        check = asyncio.create_task(SelfCheck(world.engine, bool).run_round(rest=0))
        while not check.done():
            turns.append(await asyncio.sleep(0))
        check.result()

    asyncio.run(reply_meanwhile())
    assert len(set(audited_in)) > 50


def test_pods_that_cannot_be_exclusive_take_turns_and_all_others_are_in_every_round(tmp_path):
    world, audited = World(), []
    world.run("db", 2)
    others = [world.pod(f"web-{number}", 1, Qos.BURSTABLE).uid for number in range(120)]
    world.engine.config = replace(world.config, host_root=tmp_path)
    world.engine.audit = lambda subject: audited.append(subject) or Findings([], EMPTY)
    check, rounds = SelfCheck(world.engine, bool), []
    for _ in range(6):
        asyncio.run(check.run_round(rest=0))
        rounds.append([pod.spec.uid for pod in audited if isinstance(pod, Pod)])
        audited.clear()
    assert all("db" in each and len(each) <= 51 for each in rounds)
    for first in range(4):
        assert {uid for each in rounds[first : first + 3] for uid in each} == {"db", *others}
