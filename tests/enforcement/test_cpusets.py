"""Enforcement under systemd, played by a server that speaks D-Bus. The lab has the real one."""

import sqlite3
from contextlib import closing

import pytest

from nri_plugin.allocation.workload import Qos
from nri_plugin.config.schema import load_config
from nri_plugin.enforcement.release import exclusive_containers, release_all
from nri_plugin.manifests.cri import Cfs
from nri_plugin.simulation.manifest import make_pod
from nri_plugin.simulation.node import simulated_node
from nri_plugin.simulation.systemd import BUS, PRIVATE, StandInSystemd
from nri_plugin.topology.cpuset import CpuSet
from tests.allocation.world import M16
from tests.daemon.support import metric, wait_until

BURSTABLE = "kubepods-burstable.slice"


@pytest.fixture
def host(request):
    kubelet = getattr(request, "param", {})
    with simulated_node(M16, {"reservedSystemCPUs": "0"}, start=False, **kubelet) as node:
        yield node, StandInSystemd(node.host)
        assert "Traceback" not in node.daemon.log, node.daemon.log


@pytest.fixture
def running(host):
    node, systemd = host
    systemd.listen()
    node.daemon.start()
    return host


def test_a_move_of_the_pool_is_one_call_for_each_qos_slice_and_touches_no_scope(running):
    node, systemd = running
    for number in range(20):
        node.run(make_pod(f"b{number}", 1, Qos.BURSTABLE))
    fractional = node.run(make_pod("fractional", 0.5))
    pod = node.add(make_pod("db", 2))
    wait_until(lambda: pod.cgroup.rpartition("/")[2] in systemd.allowed)
    systemd.calls.clear()
    pod.start()
    assert systemd.allowed[BURSTABLE] == fractional.cpus() == M16.online - pod.cpus()
    wait_until(lambda: systemd.allowed[fractional.cgroup.rpartition("/")[2]] == fractional.cpus())
    # A pod's slice may still be due a call from its own start.
    of_pods = {each.cgroup.rpartition("/")[2] for each in (fractional, pod)}
    others = sorted(call for call in systemd.calls if call[0] not in of_pods)
    assert others == [("kubepods-besteffort.slice", "AllowedCPUs"), (BURSTABLE, "AllowedCPUs")]
    assert of_pods < {unit for unit, _ in systemd.calls}


def test_while_systemd_hangs_files_are_written_and_properties_follow(running):
    node, systemd = running
    systemd.responsive.clear()
    pods = [node.run(make_pod(name, 2)) for name in "abc"]
    pool = M16.online - CpuSet.union(pod.cpus() for pod in pods)
    assert (len(pool), node.shared_cpus(), list(node.port.drops)) == (10, pool, [])
    pods[0].restart()
    assert node.shared_cpus() == pool
    pods[1].resize(cpus=1)
    pods[2].delete()
    assert pods[1].quota() is None
    pool = node.shared_cpus()
    assert len(pool) == 13
    node.cgroups.write(node.cgroups.qos_cgroup(Qos.BURSTABLE), "cpuset.cpus", M16.online)
    wait_until(lambda: node.shared_cpus() == pool)
    assert metric(node, "drift_repairs_total") == 0, "it took a self-check"
    systemd.responsive.set()
    wait_until(lambda: systemd.allowed[BURSTABLE] == pool)


def test_a_wide_pool_that_systemd_has_not_got_to_is_replaced_by_the_narrow_one(running):
    node, systemd = running
    pod = node.run(make_pod("db", 2))
    sharers = [node.run(make_pod(f"f{number}", 0.1)) for number in range(30)]
    units, pool = [each.cgroup.rpartition("/")[2] for each in sharers], M16.online - pod.cpus()
    wait_until(lambda: all(systemd.allowed.get(unit) == pool for unit in units))
    systemd.responsive.clear()
    systemd.given.clear()
    pod.restart()
    assert all(each.cpus() == pool for each in sharers)
    systemd.responsive.set()
    wait_until(lambda: pool in systemd.given)
    wait_until(lambda: all(systemd.allowed[unit] == pool for unit in units))
    assert 0 < systemd.given.count(M16.online) <= 8


def test_with_neither_socket_files_are_written_and_properties_follow(host):
    node, systemd = host
    node.daemon.start()
    pool = M16.online - node.run(make_pod("db", 2)).cpus()
    assert node.shared_cpus() == pool
    wait_until(lambda: "cannot reach systemd" in node.daemon.log)
    systemd.listen()
    wait_until(lambda: systemd.allowed.get(BURSTABLE) == pool)
    node.daemon.stop()  # The log is written behind the replies.
    assert node.daemon.log.count("cannot reach systemd") == 1


def test_release_gives_everything_back(running):
    node, systemd = running
    pod = node.run(make_pod("db", 2, sidecars={"side": 0.5}))
    config = load_config(node.config_path)
    assert exclusive_containers(config) == ["default/db/app"]
    node.daemon.stop()
    drop_ins = node.host.root / f"run/systemd/transient/{BURSTABLE}.d"
    drop_ins.mkdir(parents=True, exist_ok=True)
    for name in ("50-AllowedCPUs.conf", "50-CPUWeight.conf"):
        (drop_ins / name).write_text("[Slice]\nAllowedCPUs=\n")
    release_all(config)
    assert [each.name for each in drop_ins.iterdir()] == ["50-CPUWeight.conf"]
    assert not any(systemd.allowed.values())
    assert (node.shared_cpus(), pod.cpus("side")) == (M16.online, M16.online)
    assert node.cgroups.quota(pod.cgroup) == 250_000
    assert not any(unit.endswith(".scope") for unit, _ in systemd.calls)


def test_without_a_bus_systemds_private_socket_serves_the_daemon_and_the_release(host):
    node, systemd = host
    systemd.listen(PRIVATE)
    node.daemon.start()
    pods = [node.run(make_pod(name, 2)) for name in "ab"]
    node.daemon.stop()
    assert systemd.allowed[BURSTABLE] == M16.online - pods[0].cpus() - pods[1].cpus()
    (line,) = [line for line in node.daemon.log.splitlines() if "setting cgroups" in line]
    assert line.endswith(PRIVATE)
    release_all(load_config(node.config_path))
    assert not any(systemd.allowed.values())


@pytest.mark.parametrize("path", [BUS, PRIVATE])
def test_calls_that_a_broken_connection_leaves_unanswered_are_made_again(host, path):
    node, systemd = host
    systemd.listen(path)
    node.daemon.start()
    pod = node.add(make_pod("db", 2))
    wait_until(lambda: pod.cgroup.rpartition("/")[2] in systemd.allowed)
    systemd.hang_ups = 1
    pod.start()
    assert node.shared_cpus() == M16.online - pod.cpus()
    wait_until(lambda: systemd.allowed[BURSTABLE] == node.shared_cpus())


def test_a_scope_gets_no_property_and_is_written_again_when_a_reload_undoes_it(running):
    node, systemd = running
    pod = node.run(make_pod("db", 2, sidecars={"side": 0.5}))
    pod.resize(cpus=3)
    other = node.run(make_pod("other", 2))
    pool = M16.online - pod.cpus() - other.cpus()
    wait_until(lambda: (pod.cpus("side"), pod.quota()) == (pool, None))
    node.cgroups.write(pod.containers["side"].cgroup, "cpuset.cpus", "")
    node.cgroups.set_quota(pod.containers["app"].cgroup, 300_000)
    wait_until(lambda: (pod.cpus("side"), pod.quota()) == (pool, None))
    assert metric(node, "drift_repairs_total") == 0, "it took a self-check"
    assert [unit for unit, _ in systemd.calls if unit.endswith(".scope")] == []


@pytest.mark.parametrize(
    ("field", "updates"),
    [
        pytest.param(b"\x52\x04\x0a\x02\x0a\x00", 0, id="a hook in its spec"),
        pytest.param(b"\x42\x18NVIDIA_VISIBLE_DEVICES=0", 0, id="a hook that a wrapper adds"),
        pytest.param(b"\x52\x00", 1, id="no hook"),
    ],
)
def test_a_container_with_a_hook_is_pinned_late_without_an_update(host, field, updates):
    node, systemd = host
    systemd.listen()
    pod = node.run(make_pod("db", 2))
    pod.containers["app"].message.MergeFromString(field)
    node.daemon.start()
    cpus = pod.cpus()
    node.daemon.restart()
    assert (len(cpus), pod.cpus(), pod.quota()) == (2, cpus, None)
    assert node.runtime.updates_of_others == updates
    assert metric(node, "allocation_events_total", 'event="recovered"') == 1
    assert [unit for unit, _ in systemd.calls if unit.endswith(".scope")] == []


def store_as_version_0_1_0(node):
    with closing(sqlite3.connect(node.run_dir / "state.db")) as database:
        database.executescript(
            "DROP TABLE roots; UPDATE pods SET "
            "record = CAST(json_remove(CAST(record AS TEXT), '$.period') AS BLOB)"
        )


@pytest.mark.parametrize("host", [{"cfs": Cfs(period_us=10_000)}], indirect=True, ids=["10ms"])
@pytest.mark.parametrize("old_store", [False, True])
@pytest.mark.parametrize(("sidecars", "quota"), [({}, 40_000), ({"side": 0.5}, 45_000)])
def test_release_puts_the_quota_back_in_kubelets_period(running, old_store, sidecars, quota):
    node, _ = running
    pod = node.run(make_pod("db", 4, sidecars=sidecars))
    node.daemon.stop()
    for cgroup in (pod.cgroup, pod.containers["app"].cgroup):
        node.cgroups.set_quota_per_second(cgroup, None)  # As after a reload.
    if old_store:
        store_as_version_0_1_0(node)
    release_all(load_config(node.config_path))
    assert node.cgroups.read(pod.cgroup, "cpu.max") == f"{quota} 10000"


@pytest.mark.parametrize("host", [{"cgroup_root": "/kubelet"}], indirect=True, ids=["kind"])
@pytest.mark.parametrize("store", ["present", "old", "lost"])
@pytest.mark.parametrize("end", ["uninstall", "upgrade and uninstall", "standby"])
def test_a_drained_node_with_a_cgroup_root_gets_its_cpus_back(running, store, end):
    node, systemd = running
    node.run(make_pod("db", 2)).delete()
    node.daemon.stop()
    unit = f"kubelet-{BURSTABLE}"
    assert systemd.allowed[unit]
    if store == "old":
        store_as_version_0_1_0(node)
    elif store == "lost":
        (node.run_dir / "state.db").write_text("not a database" * 100)
    if end == "standby":
        (node.host.root / "var/lib/kubelet/cpu_manager_state").write_text('{"policyName":"static"}')
    if end != "uninstall":
        node.daemon.start()
        node.daemon.stop()
    if end != "standby":
        release_all(load_config(node.config_path))
    assert not systemd.allowed[unit]
