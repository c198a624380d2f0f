import signal
import socket
import sqlite3
from contextlib import closing

import pytest

from nri_plugin.allocation.workload import Qos
from nri_plugin.config.schema import load_config
from nri_plugin.enforcement.release import release_all
from nri_plugin.errors import UserError
from nri_plugin.host.store import read_store
from nri_plugin.simulation.manifest import make_pod
from nri_plugin.topology.cpuset import CpuSet
from tests.allocation.world import M16, cpus
from tests.daemon.support import metric, wait_until


def test_cgroup_v1_is_refused_with_the_fix(make_node):
    node = make_node(start=False)
    (node.cgroups.root / "cgroup.controllers").unlink()
    with pytest.raises(UserError, match=r"systemd\.unified_cgroup_hierarchy=1"):
        node.daemon.start()


def test_a_second_instance_refuses_to_run(node):
    second = node.cli("run")
    assert (second.returncode, "already running" in second.stderr) == (1, True)
    assert node.port.sessions == 1


def test_it_tells_systemd_when_it_is_ready_alive_and_stopping(make_node):
    node = make_node(start=False)
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager:
        manager.bind(address := str(node.directory / "notify"))
        manager.settimeout(60)
        node.daemon.environment |= {"NOTIFY_SOCKET": address, "WATCHDOG_USEC": "400000"}
        node.daemon.start()
        messages = iter(lambda: manager.recv(4096), None)
        assert b"READY=1" in messages
        assert b"WATCHDOG=1" in messages
        node.daemon.signal(signal.SIGTERM)
        assert b"STOPPING=1" in messages
    assert node.daemon.wait() == 0


def test_it_comes_back_when_the_runtime_does(node):
    pod = node.run(make_pod("db", 2))
    before = pod.cpus()
    node.port.close()
    wait_until(lambda: node.http_get("/healthz")[0] == 503)
    node.port.open()
    wait_until(lambda: node.port.connected)
    assert (pod.cpus(), node.http_get("/healthz")[0]) == (before, 200)


def test_a_synchronize_in_parts_is_acted_on_only_when_whole(make_node):
    node = make_node(start=False)
    node.port.synchronize_part_bytes = 50_000
    unpinned = node.run(make_pod("first", 12))
    for number in range(150):
        node.run(make_pod(f"b{number}", 0.1, Qos.BURSTABLE))
    pinned = node.add(make_pod("last", 2))
    pinned.start_container("app", cpus("1,9"))
    node.daemon.start()
    assert (pinned.cpus(), len(unpinned.cpus() - pinned.cpus())) == (cpus("1,9"), 12)
    assert node.runtime.updates_of_others == 1


def test_it_stands_by_while_kubelets_policy_is_static(make_node):
    node = make_node(start=False)
    state = node.host.root / "var/lib/kubelet/cpu_manager_state"
    state.write_text('{"policyName":"static"}')
    node.daemon.start()
    pod, shared = node.add(make_pod("db", 2)), node.add(make_pod("b", 1, Qos.BURSTABLE))
    pod.start_container("app", cpus("3,5"))
    shared.start_container("app", cpus("0-2,4,6-15"))
    wait_until(lambda: "standing by" in node.daemon.log)
    assert node.shared_cpus() == M16.online

    state.write_text('{"policyName":"none"}')
    wait_until(lambda: node.port.sessions == 2)
    assert (pod.cpus(), node.shared_cpus()) == (cpus("3,5"), M16.online - cpus("3,5"))
    pod.resize(cpus=1)
    assert shared.cpus() == M16.online - pod.cpus()

    state.write_text('{"policyName":"static"}')
    wait_until(lambda: node.shared_cpus() == pod.pause_cpus() == M16.online)


@pytest.mark.parametrize("damage", [None, b"", b"not a database" * 100])
def test_a_lost_or_garbled_store_moves_nothing(node, damage):
    pod = node.run(make_pod("db", 3))
    before = pod.cpus()
    node.daemon.stop()
    store = node.run_dir / "state.db"
    store.unlink() if damage is None else store.write_bytes(damage)
    node.daemon.start()
    assert (pod.cpus(), node.runtime.updates_of_others) == (before, 0)
    aside = [path.read_bytes() for path in node.run_dir.glob("state.db.garbled-*[0-9]")]
    assert aside == ([damage] if damage else [])


def test_a_store_from_a_newer_version_is_left_untouched(node):
    node.daemon.stop()
    store = node.run_dir / "state.db"
    with closing(sqlite3.connect(store)) as database:
        database.execute("PRAGMA user_version = 99")
    before = store.read_bytes()
    with pytest.raises(UserError, match="newer version"):
        node.daemon.start()
    assert store.read_bytes() == before


def test_a_reload_moves_nothing_and_a_bad_one_is_rejected(node):
    pod = node.run(make_pod("db", 2))
    before = pod.cpus()
    node.configure({"reservedSystemCPUs": "0", "placement": "algined"})
    node.daemon.signal(signal.SIGHUP)
    wait_until(lambda: "the old one stays" in node.daemon.log)
    node.configure({"reservedSystemCPUs": str(before | cpus("0-11"))})
    node.daemon.signal(signal.SIGHUP)
    wait_until(lambda: "stays on reserved CPUs" in node.daemon.log)
    assert pod.cpus() == before
    assert node.run(make_pod("new", 2)).cpus() <= cpus("12-15")


def test_cpus_going_offline_and_online_are_followed(make_node):
    node = make_node(start=False)
    node.host.take_offline(cpus("7,15"))
    node.daemon.start()
    pod, shared = node.run(make_pod("db", 4)), node.run(make_pod("b", 1, Qos.BURSTABLE))
    kept = pod.cpus() - (lost := CpuSet.of([pod.cpus().lowest]))
    node.host.take_offline(lost)
    node.host.bring_online(cpus("7,15"))
    wait_until(lambda: len(pod.cpus()) == 4 and shared.cpus() == M16.online - lost - pod.cpus())
    assert kept <= pod.cpus()
    node.run(make_pod("carrier", 1, Qos.BURSTABLE))
    assert pod.containers["app"].spec.cpu.cpus == str(pod.cpus())
    assert metric(node, "overlapping_cpus") == 0


@pytest.mark.parametrize("ran_before", [False, True])
def test_standby_leaves_cpusets_that_are_not_ours(make_node, ran_before):
    node = make_node(start=ran_before)
    burstable = node.cgroups.qos_cgroup(Qos.BURSTABLE)
    (node.host.root / "var/lib/kubelet/cpu_manager_state").write_text('{"policyName":"static"}')
    if ran_before:
        wait_until(lambda: not node.cgroups.read(burstable, "cpuset.cpus"))
        wait_until(lambda: not read_store(node.run_dir).roots)
        node.daemon.stop()
    node.cgroups.write(burstable, "cpuset.cpus", "0-5")
    node.daemon.start()
    assert node.shared_cpus() == cpus("0-5")
    node.daemon.stop()
    assert release_all(load_config(node.config_path)) == []


def test_standby_clears_our_cpusets_though_the_store_is_lost(node):
    node.run(make_pod("db", 2))
    node.daemon.stop()
    (node.run_dir / "state.db").unlink()
    (node.host.root / "var/lib/kubelet/cpu_manager_state").write_text('{"policyName":"static"}')
    node.daemon.start()
    assert node.shared_cpus() == M16.online


def test_a_take_over_believes_nothing_from_before_the_standby(node):
    node.run(make_pod("crashed", 2)).stop_container()
    state = node.host.root / "var/lib/kubelet/cpu_manager_state"
    state.write_text('{"policyName":"static"}')
    wait_until(lambda: metric(node, "standby") == 1)
    state.write_text('{"policyName":"none"}')
    wait_until(lambda: node.port.sessions == 2)
    assert metric(node, "held_cpus") == 0


def test_standby_leaves_a_cgroup_beside_the_pods_alone(node):
    other = f"{node.cgroups.qos_cgroup(Qos.GUARANTEED)}/administrators"
    node.cgroups.write(other, "cpuset.cpus", "0-5")
    node.run(make_pod("db", 2))
    (node.host.root / "var/lib/kubelet/cpu_manager_state").write_text('{"policyName":"static"}')
    wait_until(lambda: not read_store(node.run_dir).roots)
    assert (node.shared_cpus(), node.cgroups.read(other, "cpuset.cpus")) == (M16.online, "0-5")
