import shutil
import signal

import pytest

from nri_plugin.config.schema import load_config
from nri_plugin.enforcement.release import release_all
from nri_plugin.simulation.files import write_files
from nri_plugin.simulation.manifest import make_pod
from nri_plugin.topology.cpuset import CpuSet
from tests.allocation.world import M16
from tests.daemon.support import metric, status, wait_until

SLICES = {"hostIsolation": "slices"}
USUAL = ("system.slice", "user.slice", "init.scope")
ALL, cpus = M16.online, CpuSet.parse


def allowed(node, *cgroups):
    return {node.cgroups.effective_cpus(each) for each in cgroups or USUAL}


def weight(node, cgroup="system.slice"):
    return int(node.cgroups.read(cgroup, "cpu.weight"))


def records(node):
    files = node.host.root.glob("run/systemd/*/*.d/50-*")
    return [f"{each.parent.name}/{each.name}" for each in files if "kubepods" not in str(each)]


def end_by(how, node):
    if how == "uninstall":
        node.daemon.kill()
        release_all(load_config(node.config_path))
    elif how == "standby":
        (node.host.root / "var/lib/kubelet/cpu_manager_state").write_text('{"policyName":"static"}')
    else:
        node.configure({"reservedSystemCPUs": "0"})
        node.daemon.signal(signal.SIGHUP) if how == "reload" else node.daemon.restart()
    wait_until(lambda: not (node.run_dir / "originals/slices.json").exists())


def test_daemons_have_left_when_a_container_starts_or_grows_and_come_back(under_systemd):
    node, systemd = under_systemd(SLICES, start=False)
    for cgroup in ("runtime.slice", "runtime.slice/containerd.service", "other.slice"):
        node.cgroups.make_unit(cgroup)
    node.daemon.start()
    covered = (*USUAL, "runtime.slice")
    pod = node.run(make_pod("db", 2))
    assert allowed(node, *covered) == {ALL - pod.cpus()}
    pod.resize(cpus=6)
    assert allowed(node, *covered) == {ALL - pod.cpus()}
    assert allowed(node, "machine.slice", "other.slice") == {ALL}
    node.daemon.stop()
    systemd.reload()
    assert allowed(node, *covered) == {ALL - pod.cpus()}

    node.daemon.start()
    pod.delete()
    wait_until(lambda: allowed(node, *covered) == {ALL})
    assert metric(node, "drift_repairs_total") == 0


def test_auto_leaves_the_host_alone(under_systemd):
    node, systemd = under_systemd()
    node.run(make_pod("db", 14))
    assert [unit for unit, _ in systemd.calls if "kubepods" not in unit] == []


def test_a_slice_that_holds_both_kubelet_and_the_pods_is_not_narrowed(under_systemd):
    node, _ = under_systemd(SLICES, cgroup_root="/kubelet", start=False)
    node.cgroups.make_unit("kubelet.slice/kubelet.service")
    node.daemon.start()
    pod = node.run(make_pod("db", 4))
    assert (len(pod.cpus()), allowed(node, "kubelet.slice")) == (4, {ALL})
    assert allowed(node, "kubelet.slice/kubelet.service") == {ALL - pod.cpus()}


@pytest.mark.parametrize("how", ["uninstall", "standby", "reload", "restart"])
def test_the_operators_settings_are_narrowed_outlast_a_kill_and_come_back(under_systemd, how):
    node, systemd = under_systemd(SLICES, start=False)
    write_files(
        node.host.root / "etc/systemd/system/system.slice.d",
        {"10-own.conf": "AllowedCPUs=0-7\nCPUWeight=200"},
    )
    systemd.reload()
    systemd.set_property("init.scope", "AllowedCPUs", "0-5")
    node.cgroups.write("kubepods.slice", "cpu.weight", 10000)
    node.daemon.start()
    first = node.run(make_pod("first", 4))
    node.daemon.restart()
    taken = first.cpus() | node.run(make_pod("second", 2)).cpus()
    assert allowed(node, "system.slice") == {cpus("0-7") - taken}
    assert weight(node) > 200

    end_by(how, node)
    assert [node.cgroups.read(each, "cpuset.cpus") for each in USUAL] == ["0-7", "", "0-5"]
    assert [weight(node, each) for each in USUAL] == [200, 100, 100]
    end_by("uninstall", node)
    assert records(node) == ["init.scope.d/50-AllowedCPUs.conf"], "only the operator's own"
    systemd.reload()
    assert [node.cgroups.read(each, "cpuset.cpus") for each in USUAL] == ["0-7", "", "0-5"]


def test_what_the_operator_sets_meanwhile_is_narrowed_counted_and_kept(under_systemd):
    node, systemd = under_systemd(SLICES)
    pod = node.run(make_pod("db", 4))
    systemd.set_property("system.slice", "AllowedCPUs", "0-9", runtime=False)
    wait_until(lambda: systemd.allowed["system.slice"] == cpus("0-9") - pod.cpus())
    wait_until(lambda: metric(node, "allocation_events_total", 'reason="Cpuset"') == 1)
    systemd.reload()  # A lasting setting hides ours.
    wait_until(lambda: allowed(node, "system.slice") == {cpus("0-9") - pod.cpus()})

    node.daemon.stop()
    systemd.set_property("user.slice", "AllowedCPUs", "8-9")
    release_all(load_config(node.config_path))
    assert [node.cgroups.read(each, "cpuset.cpus") for each in USUAL] == ["0-9", "8-9", ""]


def test_a_late_write_of_a_slow_systemd_is_not_taken_for_the_operators(under_systemd):
    node, systemd = under_systemd(SLICES)
    pods = [node.run(make_pod("first", 4))]
    stale = ALL - pods[0].cpus()
    wait_until(lambda: systemd.allowed["system.slice"] == stale)
    systemd.responsive.clear()
    pods += [node.run(make_pod(name, 2)) for name in "abc"]
    node.daemon.kill()
    systemd.reload()
    assert allowed(node) == {stale}
    systemd.responsive.set()
    for pod in pods:
        pod.delete()
    node.daemon.start()
    wait_until(lambda: allowed(node) == {ALL})


def test_a_lost_table_does_not_make_our_own_set_the_operators(under_systemd):
    node, _ = under_systemd(SLICES)
    pod = node.run(make_pod("db", 4))
    node.daemon.stop()
    shutil.rmtree(node.run_dir)
    node.daemon.start()
    pod.delete()
    wait_until(lambda: allowed(node) == {ALL})


def test_an_operators_set_that_equals_what_we_would_write_stays_theirs(under_systemd):
    node, systemd = under_systemd()
    systemd.set_property("system.slice", "AllowedCPUs", "0", runtime=False)
    pod = node.run(make_pod("full", 15))
    node.configure({"reservedSystemCPUs": "0", **SLICES})
    node.daemon.restart()
    pod.delete()
    wait_until(lambda: allowed(node, "user.slice") == {ALL})
    assert allowed(node, "system.slice") == {cpus("0")}
    end_by("uninstall", node)
    assert allowed(node, "system.slice") == {cpus("0")}


def test_a_slice_follows_the_grants_while_its_service_is_down(under_systemd):
    node, _ = under_systemd(SLICES, start=False)
    for cgroup in ("node.slice", "node.slice/kubelet.service"):
        node.cgroups.make_unit(cgroup)
    node.daemon.start()
    first = node.run(make_pod("first", 2))
    node.cgroups.remove("node.slice/kubelet.service")
    node.daemon.restart()
    second = node.run(make_pod("second", 2))
    assert allowed(node, "node.slice") == {ALL - first.cpus() - second.cpus()}


def test_a_slice_that_appears_later_is_narrowed_too(under_systemd):
    node, _ = under_systemd(SLICES, start=False)
    node.cgroups.remove("user.slice")
    node.daemon.start()
    pod = node.run(make_pod("db", 4))
    node.cgroups.make_unit("user.slice")
    wait_until(lambda: allowed(node) == {ALL - pod.cpus()})


def test_on_a_full_node_daemons_weigh_as_much_as_pods_until_there_is_room(under_systemd):
    node, _ = under_systemd(SLICES)
    node.cgroups.write("kubepods.slice", "cpu.weight", 10000)
    pod = node.run(make_pod("full", 15))
    assert allowed(node) == {cpus("0")}
    assert [weight(node, each) for each in USUAL] == [10000, 100, 10000]
    pod.delete()
    wait_until(lambda: weight(node) == 100)


def test_the_floor_outranks_exclusivity_and_says_so(under_systemd):
    node, _ = under_systemd(SLICES, "epyc-genoa-nps1-384")
    pod = node.run(make_pod("full", 383))
    assert allowed(node) == {cpus("0,382-383")}
    assert (status(node)["host"]["lent_cpus"], metric(node, "host_lent_cpus")) == ("382-383", 2)
    assert "stay on the exclusive CPUs 382-383" in node.cli("doctor").stdout
    assert "stay on the exclusive CPUs 382-383" in node.cli("status").stdout
    pod.resize(cpus=380)
    wait_until(lambda: metric(node, "host_lent_cpus") == 0)
