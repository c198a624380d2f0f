from nri_plugin.allocation.workload import Qos
from nri_plugin.simulation.plugin_port import NriEvent
from nri_plugin.simulation.pod import make_pod
from tests.allocation.world import M16
from tests.daemon.support import metric, wait_until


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


def test_a_sandbox_that_is_slow_to_start_causes_no_reconnection(node):
    with node.runtime.withholding(NriEvent.RunPodSandbox):
        pod = node.add(make_pod("slow", 2))
    node.cgroups.write(pod.sandbox.pause_cgroup, "cpu.weight", 1)
    rounds = {0}
    wait_until(
        lambda: rounds.add(metric(node, "last_self_check_timestamp_seconds")) or len(rounds) > 3
    )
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
