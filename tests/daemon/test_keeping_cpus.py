"""A container keeps the CPUs that it is due, and no more, whatever happens around it."""

import re

import pytest

from nri_plugin.allocation.workload import Qos
from nri_plugin.manifests.cri import DEFAULT_CFS, linux_resources
from nri_plugin.placement.resources import NOTHING, Resources
from nri_plugin.simulation.manifest import make_pod
from nri_plugin.topology.cpuset import CpuSet
from tests.allocation.world import M16, M32, cpus
from tests.daemon.support import full_disk, metric, notice, status, wait_until, with_settable_clock

STRICT = {"topologyManagerPolicy": "single-numa-node"}
WHOLE_CORES = {"reservedSystemCPUs": "0,8", "cpuManagerPolicyOptions": "full-pcpus-only"}
NO_CPU_VALUES = linux_resources(NOTHING, Resources(memory=64 << 20), DEFAULT_CFS)


def row(node, name="app", pod="db"):
    rows = status(node)["containers"]
    return next(each for each in rows if (each["pod"], each["container"]) == (pod, name))


@pytest.mark.parametrize(
    ("config", "annotation", "size", "keeps"),
    [
        pytest.param({}, "required", 0.01, 0, id="a fraction, where exclusive is required"),
        pytest.param({}, "required", 2.5, 2, id="a larger fraction"),
        pytest.param(WHOLE_CORES, "true", 1, 0, id="half a core"),
        pytest.param(WHOLE_CORES, "true", 5, 4, id="two cores and a half"),
    ],
)
@pytest.mark.parametrize("applied_by", ["a restart of the container", "an outage"])
def test_a_refused_shrink_that_is_applied_all_the_same_leaves_no_more_than_asked(
    make_node, config, annotation, size, keeps, applied_by
):
    node = make_node(config=config)
    pod = node.run(make_pod("db", 12, annotations={"nri-cpuset/exclusive": annotation}))
    before = pod.cpus()
    assert not pod.resize(cpus=size)
    if applied_by == "an outage":
        node.daemon.stop()
        assert pod.apply()
        node.daemon.start()
    else:
        assert pod.restart()
    assert "asks for" in row(node)["problem"]
    assert len(M16.online - node.shared_cpus()) == keeps
    assert (pod.cpus() <= before, pod.quota()) == (bool(keeps), None if keeps else size * 100_000)


@pytest.mark.parametrize("others", [0, 11], ids=["with room", "on a full node"])
def test_a_restart_of_all_containers_gives_the_same_cpus_and_must_keep_set(node, others):
    low = node.run(make_pod("low", 2))
    pod = node.run(make_pod("db", 4, init={"first": 4, "second": 1}))
    low.delete()
    before, kept = pod.cpus(), str(max(pod.cpus()))
    node.cli("keep", "default/db/app", kept)
    if others:
        node.run(make_pod("rest", others))
    for _ in range(2):
        pod.remove_containers()
        assert pod.start_container("first")
        node.daemon.restart()
        pod.start()
        assert (pod.cpus(), row(node)["keep"], status(node)["held"]) == (before, kept, [])


def boot_record_has(node, count):
    path = node.state_dir / "last-boot.json"
    return path.exists() and path.read_text().count('"namespace"') == count


def test_after_a_reboot_pods_that_start_before_us_are_pinned_late_on_the_cpus_they_had(make_node):
    node = make_node()
    gap, *pods = [node.run(make_pod(f"db-{size}", size)) for size in (3, 4, 2, 1)]
    gap.delete()
    before = [pod.cpus() for pod in pods]
    node.daemon.stop()
    node.reboot(start=False)
    for pod in pods[1:]:
        pod.start()
        assert pod.cpus() == node.machine.online
    node.daemon.start()
    pods[0].start()
    wait_until(lambda: [pod.cpus() for pod in pods] == before)


@pytest.mark.parametrize("restarts", [False, True], ids=["", "and a restart of the daemon"])
def test_after_a_reboot_each_container_gets_the_cpus_it_had_in_any_order(make_node, restarts):
    node = make_node(M32, STRICT | {"reservedSystemCPUs": "0,16"})
    sizes = {"a": 8, "b": 6, "c": 10, "d": 4}
    pods = {name: node.run(make_pod(name, n, init={"init": 2})) for name, n in sizes.items()}
    before = {name: pod.cpus() for name, pod in pods.items()}
    node.daemon.stop()
    node.reboot()
    for name in sorted(sizes, key=sizes.get):
        pods[name].start()
        pods[name].collect_garbage()
        if restarts:
            node.daemon.restart()
    assert {name: pod.cpus() for name, pod in pods.items()} == before
    assert status(node)["held"] == []


def test_after_a_power_cut_held_cpus_yield_to_a_new_pod_and_a_new_policy_counts(node):
    gone, odd = node.run(make_pod("gone", 8)), node.run(make_pod("odd", 3))
    wait_until(lambda: boot_record_has(node, 2))
    node.configure(WHOLE_CORES)
    node.reboot()
    assert {each["pod"] for each in status(node)["held"]} == {gone.manifest.name, "odd"}
    odd.start()
    assert "SMTAlignmentError" in odd.refusals["app"]
    assert len(node.run(make_pod("new", 14)).cpus()) == 14


def test_a_garbled_boot_record_costs_only_itself(make_node):
    node = make_node(start=False)
    node.state_dir.mkdir()
    (node.state_dir / "last-boot.json").write_text('{"pods": {"a": [')
    node.daemon.start()
    node.run(make_pod("db", 2))
    wait_until(lambda: boot_record_has(node, 1))


@pytest.mark.parametrize(("first", "then"), [(2, 6), (6, 2), (1.5, 4), (4, 1.5)])
def test_a_runtime_that_lists_the_first_size_does_not_undo_a_resize(make_node, first, then):
    node = make_node(cri_o=True)
    pod = node.run(make_pod("db", first))
    pod.resize(cpus=then)
    before = pod.cpus(), pod.quota()
    node.restart_runtime()
    for _ in range(2):
        wait_until(lambda: node.port.connected)
        assert (pod.cpus(), pod.quota(), row(node)["millicpus"]) == (*before, then * 1000)
        node.daemon.restart()


@pytest.mark.parametrize(
    ("containers", "total"),
    [
        pytest.param({"app": 2}, 0, id="alone"),
        pytest.param({"helper": 1, "app": 5}, 0, id="two exclusive"),
        pytest.param({"helper": 0.5, "app": 2}, 0, id="beside a fraction"),
        pytest.param({"app": None}, 4, id="with its pod's total"),
        pytest.param({"app": 2, "helper": None}, 4, id="beside one that inherits"),
    ],
)
@pytest.mark.parametrize("restarts", [False, True], ids=["running", "restarted midway"])
def test_a_kubelet_that_has_lost_its_record_of_sizes_moves_nothing(
    node, containers, total, restarts
):
    pod = node.run(make_pod("db", containers, pod_cpus=total))

    def found():
        return [(pod.cpus(name), pod.quota(name)) for name in containers]

    before = found()
    pod.forget_sizes()
    if restarts:
        node.runtime.update(pod.containers["app"], NO_CPU_VALUES, False)
        node.daemon.stop()
        node.daemon.start()
    assert pod.apply()
    wait_until(lambda: found() == before)
    node.daemon.stop()
    assert set(re.findall(r"default/db/\w+: (\w+)", node.daemon.log)) <= {"allocated", "recovered"}


def test_a_stale_record_does_not_outrank_a_spec_and_a_cgroup_that_agree(make_node):
    node = make_node(start=False)
    late = node.run(make_pod("db", 6))
    node.daemon.start()
    node.daemon.stop()
    stale = (node.run_dir / "state.db").read_bytes()
    node.daemon.start()
    late.resize(cpus=2)
    second = node.run(make_pod("second", 13))
    before = late.cpus(), second.cpus()
    node.daemon.stop()
    (node.run_dir / "state.db").write_bytes(stale)
    node.daemon.start()
    assert (late.cpus(), second.cpus()) == before
    assert "pinned late" not in node.daemon.log.rpartition("serving metrics")[2]


def test_keep_fails_while_the_store_cannot_be_written(node):
    pod = node.run(make_pod("db", 4))
    with full_disk(node):
        failed = node.cli("keep", "default/db/app", str(pod.cpus()))
        assert (failed.returncode, "cannot be written" in failed.stderr) == (1, True)
        assert row(node)["keep"] == ""
    assert node.cli("keep", "default/db/app", str(pod.cpus())).returncode == 0


def test_a_shrink_waits_for_its_notice_to_be_written(node):
    pod = node.run(make_pod("db", 4, annotations={"nri-cpuset/scale-down-delay": "100ms"}))
    with full_disk(node):
        assert not pod.resize(cpus=2)
        deadline = row(node)["notice"]["deadline"]
        wait_until(lambda: status(node)["time"] > deadline)
        assert not pod.apply()
        newcomer = node.run(make_pod("new", 1, annotations=pod.manifest.annotations))
        assert "cannot be written" in newcomer.refusals["app"]
    wait_until(pod.apply)
    newcomer.start()
    assert (notice(pod, "current"), notice(newcomer, "coming")) == (
        str(pod.cpus()),
        str(newcomer.cpus()),
    )


@pytest.mark.parametrize("step", [120, -3600])
def test_a_step_of_the_wall_clock_neither_ends_a_notice_nor_keeps_it(make_node, step):
    node = make_node(start=False)
    step_clock = with_settable_clock(node)
    pod = node.run(make_pod("db", 4, annotations={"nri-cpuset/scale-down-delay": "60s"}))
    assert not pod.resize(cpus=2)
    step_clock(step)
    assert not pod.apply()
    node.daemon.restart()
    assert not pod.apply()
    if step < 0:
        step_clock(2 * step)
        wait_until(lambda: notice(pod, "coming") == notice(pod, "current"))


def test_only_cpus_that_the_pods_ancestors_allow_are_handed_out(make_node):
    node = make_node(config={"reservedSystemCPUs": "4"}, cgroup_root="/kubelet", start=False)
    node.cgroups.confine_cgroup_root(allowed := cpus("4-7,12-15"))
    node.daemon.start()
    shared, pod = node.run(make_pod("web", 1, Qos.BURSTABLE)), node.run(make_pod("db", 2))
    assert (len(pod.cpus()), shared.cpus()) == (2, allowed - pod.cpus())
    assert "available=5" in node.run(make_pod("big", 6)).refusals["app"]
    node.cgroups.confine_cgroup_root(allowed := allowed - CpuSet.of([pod.cpus().lowest]))
    wait_until(lambda: len(pod.cpus()) == 2 and shared.cpus() == allowed - pod.cpus())


def test_it_is_reported_when_the_whole_shared_pool_goes_offline(node):
    node.run(make_pod("web", 1, Qos.BURSTABLE))
    node.run(make_pod("db", 15))
    node.host.take_offline(cpus("0"))
    wait_until(lambda: metric(node, "degraded_containers") == 1)
    assert "no other CPU is left" in row(node)["problem"]
    node.host.bring_online(cpus("0"))
    wait_until(lambda: metric(node, "degraded_containers") == 0)


def test_a_pod_that_a_shutdown_has_ended_is_expected_back_and_a_deleted_one_is_not(node):
    ended, deleted = node.run(make_pod("ended", 2)), node.run(make_pod("deleted", 2))
    ended.finish()
    deleted.delete()
    node.run(make_pod("fraction", 0.5))
    node.daemon.stop()
    node.reboot()
    assert [each["pod"] for each in status(node)["held"]] == ["ended"]


def test_after_a_reboot_a_sidecar_without_resources_is_not_taken_for_the_app(make_node):
    node = make_node(config=WHOLE_CORES)
    pod = node.run(make_pod("db", {"app": 2, "side": None}, pod_cpus=3))
    node.daemon.stop()
    node.reboot()
    pod.replace_sandbox()
    assert pod.start_container("side"), pod.refusals
