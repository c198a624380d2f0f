import json
import shutil
import signal

import pytest

from nri_plugin.allocation.workload import Qos
from nri_plugin.config.schema import load_config
from nri_plugin.enforcement.release import release_all
from nri_plugin.simulation.cgroups import Driver
from nri_plugin.simulation.manifest import make_pod
from nri_plugin.simulation.systemd import AssertionFailed
from tests.allocation.world import M16
from tests.daemon.support import metric, status, wait_until

WAIT = {"whileAway": "wait"}


def ours(node):
    return sorted(path.name for path in (node.host.root / "run/systemd/system").iterdir())


def finding(node, name="while-away"):
    checks = json.loads(node.cli("doctor", "--json").stdout)["checks"]
    return next((each["verdict"], each["detail"]) for each in checks if each["name"] == name)


def protected(node, how):
    wait_until(lambda: metric(node, "while_away", f'protection="{how}"') == 1)


def waits(node):
    try:
        node.run(make_pod("probe", 0.1)).delete()
    except AssertionFailed:
        return True
    return False


@pytest.mark.parametrize("cgroup_root", ["", "/kubelet"])
def test_a_pod_that_starts_in_an_outage_runs_in_the_pool_until_it_is_pinned(
    under_systemd, cgroup_root
):
    node, systemd = under_systemd(cgroup_root=cgroup_root)
    db = node.run(make_pod("db", 4))
    node.daemon.kill()
    late = node.run(make_pod("late", 2))
    assert late.cpus() == late.pause_cpus() == M16.online - db.cpus()
    assert systemd.settings(late.cgroup.rpartition("/")[2])["After"] == "nri-cpuset.service"
    assert finding(node)[1].startswith("confine: ")

    node.daemon.start()
    systemd.reload()
    assert (len(late.cpus()), len(late.cpus() | db.cpus())) == (2, 6)
    assert node.shared_cpus() == M16.online - db.cpus() - late.cpus()


def test_the_drop_in_has_let_go_of_cpus_when_their_container_starts_even_if_systemd_hangs(
    under_systemd,
):
    node, systemd = under_systemd()
    protected(node, "confine")
    systemd.responsive.clear()
    db = node.run(make_pod("db", 4))
    assert systemd.settings("kubepods-podnew.slice")["AllowedCPUs"] == str(M16.online - db.cpus())
    systemd.responsive.set()


@pytest.mark.parametrize("leave", ["kill", "stop", "runtime"])
def test_with_wait_only_guaranteed_pods_wait_and_only_while_the_daemon_is_away(
    under_systemd, leave
):
    node, systemd = under_systemd(WAIT)
    protected(node, "wait")
    assert not waits(node)
    node.port.close() if leave == "runtime" else getattr(node.daemon, leave)()
    wait_until(lambda: waits(node))
    for qos in (Qos.BURSTABLE, Qos.BEST_EFFORT):
        assert node.run(make_pod(qos.name.lower(), 1, qos)).is_running()
        assert "AssertPathExists" not in systemd.settings(
            f"kubepods-{qos.name.lower().replace('_', '')}.slice"
        )
    assert finding(node) == ("ok", "wait: without the daemon, a new Guaranteed pod waits")

    node.port.open() if leave == "runtime" else node.daemon.start()
    wait_until(lambda: not waits(node))
    assert len(node.run(make_pod("db", 2)).cpus()) == 2


def test_a_reload_of_the_config_turns_waiting_off(under_systemd):
    node, _ = under_systemd(WAIT)
    protected(node, "wait")
    node.configure({"reservedSystemCPUs": "0"})
    node.daemon.signal(signal.SIGHUP)
    protected(node, "confine")
    node.daemon.kill()
    assert not waits(node)


def test_the_self_check_writes_drop_ins_that_have_gone_again(under_systemd):
    node, _ = under_systemd(WAIT)
    protected(node, "wait")
    before = ours(node)
    for name in before:
        shutil.rmtree(node.host.root / "run/systemd/system" / name)
    wait_until(lambda: metric(node, "allocation_events_total", 'reason="DropIn"') == len(before))
    assert (ours(node), waits(node)) == (before, False)
    node.daemon.kill()
    assert waits(node)


@pytest.mark.parametrize("end", ["uninstall", "standby", "standby at a start"])
def test_no_drop_in_is_left_when_the_daemon_is_no_longer_in_charge(under_systemd, end):
    node, _ = under_systemd(WAIT)
    node.run(make_pod("db", 2, sidecars={"side": 0.5}))
    assert any(name.endswith(".scope.d") for name in ours(node))
    if end != "standby":
        node.daemon.kill()
    if end == "uninstall":
        release_all(load_config(node.config_path))
    else:
        (node.host.root / "var/lib/kubelet/cpu_manager_state").write_text('{"policyName":"static"}')
    if end == "standby at a start":
        node.daemon.start()
    wait_until(lambda: ours(node) == [])
    assert node.run(make_pod("new", 2)).pause_cpus() == M16.online
    assert ours(node) == []


@pytest.mark.parametrize(
    ("node_has", "cause"),
    [
        ({"version": "249.11-0ubuntu3"}, "systemd 249 is older than 252"),
        ({"driver": Driver.CGROUPFS}, "kubelet uses the cgroupfs driver"),
    ],
)
@pytest.mark.parametrize(("mode", "verdict"), [("confine", "warn"), ("wait", "fail")])
def test_doctor_says_why_there_is_no_protection(under_systemd, node_has, cause, mode, verdict):
    node, _ = under_systemd({"whileAway": mode}, **node_has)
    wait_until(lambda: status(node)["host"]["unprotected_because"] == cause)
    found = finding(node)
    assert (found[0], cause in found[1], ours(node)) == (verdict, True, [])


def test_a_directory_that_cannot_be_written_is_reported_until_it_can(under_systemd):
    node, _ = under_systemd(WAIT, start=False)
    obstacle = node.host.root / "run/systemd/system/kubepods-besteffort.slice.d"
    obstacle.touch()
    node.daemon.start()
    wait_until(lambda: "cannot write" in status(node)["host"]["unprotected_because"])
    assert "kubepods-.slice.d" not in ours(node), "without its masks it would stop kubelet"
    obstacle.unlink()
    protected(node, "wait")


def test_pods_do_not_wait_for_a_daemon_that_is_back_but_cannot_rewrite_the_drop_in(under_systemd):
    node, _ = under_systemd(WAIT)
    protected(node, "wait")
    node.daemon.kill()
    for directory in (node.host.root / "run/systemd/system").iterdir():
        (directory / ".10-nri-cpuset.conf.new").mkdir()  # Writes fail, as when /run is full.
    node.daemon.start()
    wait_until(lambda: "cannot write" in status(node)["host"]["unprotected_because"])
    assert not waits(node)


def test_a_reload_of_systemd_in_an_outage_keeps_a_sidecar_off_and_a_quota_lifted(under_systemd):
    node, systemd = under_systemd()
    pod = node.run(make_pod("db", 2, sidecars={"side": 0.5}))
    pod.resize(cpus=3)
    wait_until(lambda: (pod.cpus("side"), pod.quota()) == (M16.online - pod.cpus(), None))
    node.daemon.stop()
    systemd.reload()
    assert (pod.cpus("side"), pod.quota()) == (M16.online - pod.cpus(), None)

    pod.delete()
    node.daemon.start()
    assert not any(name.endswith(".scope.d") for name in ours(node))
