import re
import threading

import pytest

from nri_plugin.allocation.workload import Qos
from nri_plugin.host.sysfs import read_machine
from nri_plugin.simulation.cgroups import Driver
from nri_plugin.simulation.equipment import equip
from nri_plugin.simulation.machine_file import load_machine
from nri_plugin.simulation.manifest import make_pod
from nri_plugin.topology.cpuset import CpuSet
from nri_plugin.topology.machine import Cpu, Machine, NumaNode

cpus = CpuSet.parse
HYBRID = Machine(
    "hybrid",
    [Cpu(n, n, 0, 0, 0, slow=n > 1) for n in range(4)],
    [NumaNode(0, 1 << 30, {0: 10}, {2 << 20: 8})],
    isolated=cpus("1"),
)


@pytest.mark.parametrize("machine", ["offline-59", "grace-2s-34numa-144", "snc2-96", HYBRID])
def test_sysfs_reads_back_as_the_machine(bare_node, machine):
    node = bare_node(machine)
    found, written = read_machine(node.host.root), node.machine
    assert (found.cpus, found.numa) == (written.cpus, written.numa)
    assert found.isolated == written.isolated


def test_a_cache_has_the_files_that_other_plugins_insist_on(node):
    cache = node.host.root / "sys/devices/system/cpu/cpu0/cache/index3"
    assert {"id", "level", "shared_cpu_list", "size", "type"} <= {x.name for x in cache.iterdir()}
    assert re.fullmatch(r"[0-9]+K\n", (cache / "size").read_text())


def test_cpus_go_offline_and_come_back(node):
    pod = node.run(make_pod("a"))
    node.host.take_offline(cpus("2,8-9"))
    assert read_machine(node.host.root).online == pod.cpus() == cpus("0-1,3-7,10-11")
    node.host.bring_online(cpus("2,8-9"))
    assert read_machine(node.host.root).cpus == node.machine.cpus


@pytest.mark.parametrize(
    ("pool", "pod_set", "own", "effective"),
    [
        pytest.param("", "", "", "0-11", id="empty sets inherit"),
        pytest.param("0-5", "", "", "0-5", id="from any height"),
        pytest.param("0-5", "", "4-7", "4-5", id="a set is cut to its parent's"),
        pytest.param("0-5", "0-1", "8-9", "0-1", id="a set outside its parent's inherits"),
    ],
)
def test_effective_cpus(node, pool, pod_set, own, effective):
    pod = node.run(make_pod("a", qos=Qos.BURSTABLE))
    levels = node.cgroups.qos_cgroup(Qos.BURSTABLE), pod.cgroup, pod.containers["app"].cgroup
    for cgroup, content in zip(levels, (pool, pod_set, own), strict=True):
        node.cgroups.write(cgroup, "cpuset.cpus", content)
    assert pod.cpus() == cpus(effective)


def test_a_partition_takes_its_cpus_from_everyone_until_it_exits(bare_node):
    node = bare_node(partitions=True)
    owner, other = node.run(make_pod("owner")), node.run(make_pod("other"))
    scope = owner.containers["app"].cgroup
    node.cgroups.write(scope, "cpuset.cpus.partition", "root")
    for cgroup in (scope, owner.cgroup, node.cgroups.qos_cgroup(Qos.GUARANTEED)):
        assert other.cpus() == cpus("0-11")
        node.cgroups.write(cgroup, "cpuset.cpus.exclusive", "0-1")
    assert (owner.cpus(), owner.pause_cpus(), other.cpus()) == (cpus("0-1"), *[cpus("2-11")] * 2)
    owner.stop_container()
    assert other.cpus() == cpus("0-11")


def test_every_cgroup_is_born_with_the_files_that_the_daemon_writes(bare_node):
    node = bare_node(partitions=True)
    node.run(make_pod("a"), gvisor=True)
    cgroups = [path for path in node.cgroups.root.rglob("*") if path.is_dir()]
    written = "cpu.max cpuset.cpus cpuset.mems cpuset.cpus.exclusive cpuset.cpus.partition"
    assert len(cgroups) == 6
    assert all((each / name).stat().st_size for each in cgroups for name in written.split())


def test_a_reader_waits_for_a_write_in_progress(node):
    pod = node.run(make_pod("a"))
    with (node.cgroups.root / pod.cgroup / "cpuset.cpus").open("wb", buffering=0) as file:
        writer = threading.Timer(0.05, file.write, [b"3\n"])
        writer.start()
        assert pod.cpus() == cpus("3")
        writer.join()


def test_the_old_value_stands_if_the_write_never_comes(node, monkeypatch):
    monkeypatch.setattr("nri_plugin.simulation.cgroups._WRITE_TIMEOUT_S", 0.01)
    pod = node.run(make_pod("a"))
    file = node.cgroups.root / pod.cgroup / "cpuset.cpus"
    file.write_text("3\n")
    assert pod.cpus() == cpus("3")
    file.write_text("")
    assert pod.cpus() == pod.pause_cpus() == cpus("3")


def test_a_cpuset_that_is_all_offline_inherits_until_a_cpu_returns(node):
    pod = node.run(make_pod("a", qos=Qos.BURSTABLE))
    node.cgroups.write(node.cgroups.qos_cgroup(Qos.BURSTABLE), "cpuset.cpus", "2-3")
    node.host.take_offline(cpus("2"))
    assert pod.cpus() == cpus("3")
    node.host.take_offline(cpus("3"))
    assert pod.cpus() == cpus("0-1,4-11")
    node.host.bring_online(cpus("2"))
    assert pod.cpus() == cpus("2")


@pytest.mark.parametrize(
    ("driver", "top", "kubepods"),
    [
        (Driver.SYSTEMD, "kubelet.slice", "kubelet-kubepods.slice"),
        (Driver.CGROUPFS, "kubelet", "kubepods"),
    ],
)
def test_a_cgroup_root_confines_every_pod(bare_node, driver, top, kubepods):
    node = bare_node(driver=driver, cgroup_root="/kubelet")
    node.cgroups.confine_cgroup_root(cpus("4-7"))
    pod = node.run(make_pod("a"))
    node.cgroups.write(pod.containers["app"].cgroup, "cpuset.cpus", "0,8")
    node.host.take_offline(cpus("7"))
    assert pod.sandbox.message.linux.cgroup_parent.startswith(f"/{top}/{kubepods}/")
    assert pod.cpus() == cpus(node.cgroups.read(top, "cpuset.cpus.effective")) == cpus("4-6")
    assert "cgroupRoot: /kubelet" in (node.host.root / "var/lib/kubelet/config.yaml").read_text()


def test_a_gvisor_pod_runs_everywhere_but_on_its_containers_partition(bare_node):
    node = bare_node(partitions=True)
    pod = node.run(make_pod("a"), gvisor=True)
    scope = pod.containers["app"].cgroup
    node.cgroups.write(scope, "cpuset.cpus.partition", "root")
    for cgroup in (scope, pod.cgroup, node.cgroups.qos_cgroup(Qos.GUARANTEED)):
        node.cgroups.write(cgroup, "cpuset.cpus.exclusive", "0-1")
    assert (node.cgroups.read(scope, "cgroup.events"), pod.cpus()) == ("populated 0", cpus("2-11"))
    pod.stop_container()
    assert node.cgroups.read(pod.cgroup, "cgroup.events") == "populated 1"


def test_a_partition_at_the_pod_holds_all_of_its_processes(bare_node):
    node = bare_node(partitions=True)
    pod, other = node.run(make_pod("a"), gvisor=True), node.run(make_pod("b"))
    node.cgroups.write(pod.cgroup, "cpuset.cpus.partition", "root")
    for cgroup in (pod.cgroup, node.cgroups.qos_cgroup(Qos.GUARANTEED)):
        node.cgroups.write(cgroup, "cpuset.cpus.exclusive", "0-1")
    assert (pod.cpus(), other.cpus()) == (cpus("0-1"), cpus("2-11"))


def test_free_huge_pages_can_be_lowered_until_a_reboot(bare_node):
    node = bare_node(HYBRID)
    pages = node.host.root / "sys/devices/system/node/node0/hugepages/hugepages-2048kB"
    node.host.set_free_hugepages(0, 2 << 20, 3)
    assert [(pages / f"{each}_hugepages").read_text() for each in ("nr", "free")] == ["8\n", "3\n"]
    node.reboot(start=False)
    assert (pages / "free_hugepages").read_text() == "8\n"


@pytest.mark.parametrize("driver", Driver)
def test_cgroups_come_and_go_with_their_processes(bare_node, driver):
    node = bare_node(driver=driver)
    pod = node.add(make_pod("a", qos=Qos.BURSTABLE))
    container = pod.begin_create("app")
    scope = node.cgroups.root / container.cgroup
    node.runtime.finish_create(container)
    assert not scope.exists()
    node.runtime.begin_start(container)
    assert "populated 1" in (scope / "cgroup.events").read_text()
    pod.stop_container()
    assert (scope.exists(), scope.parent.exists()) == (False, True)
    pod.finish()
    assert not scope.parent.exists()
    assert "populated 0" in (scope.parent.parent / "cgroup.events").read_text()


def test_the_cgroupfs_layout(bare_node):
    pod = bare_node(driver=Driver.CGROUPFS).run(make_pod("a", qos=Qos.BEST_EFFORT))
    container = pod.containers["app"]
    assert container.cgroup == f"kubepods/besteffort/pod{pod.uid}/{container.id}"
    assert container.message.linux.cgroups_path == f"/{container.cgroup}"


def test_pinned_threads_show_in_proc(node):
    pod = node.run(make_pod("a"))
    threads = node.cgroups.root / pod.containers["app"].cgroup / "cgroup.threads"
    thread = pod.pin_thread("app", cpus("3"))
    assert str(thread) in threads.read_text().split()
    assert (node.host.root / f"proc/{thread}/status").read_text() == "Cpus_allowed_list:\t3\n"
    pod.stop_thread("app", thread)
    assert str(thread) not in threads.read_text().split()


def test_only_the_pod_cgroup_shows_huge_pages(bare_node):
    node = bare_node(equip(load_machine("small-2s-12"), ["hugepages-1Gi=4Gi"])[0])
    pod = node.run(make_pod("a", {"x": 1, "y": 1}, scalars={"hugepages-1Gi": 1 << 30}))
    assert node.cgroups.read(pod.cgroup, "hugetlb.1GB.max") == str(2 << 30)
    assert not pod.containers["x"].spec.hugepage_limits
