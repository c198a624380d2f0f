"""The Guaranteed pods that run in the shared pool, when that moves."""

import pytest

from nri_plugin.config.schema import load_config
from nri_plugin.enforcement.release import release_all
from nri_plugin.simulation.manifest import make_pod
from tests.allocation.world import M16
from tests.daemon.support import metric, wait_until, with_prelude

ALL = M16.online
NEVER_TELLS = """
from nri_plugin.enforcement import followers
followers._AFTER_NARROWING_S = followers._AFTER_WIDENING_S = 3600
"""


def unit(pod):
    return pod.cgroup.rpartition("/")[2]


def drop_ins(node):
    return sorted((node.host.root / "run/systemd/system").glob("*/9?-nri-cpuset-*"))


@pytest.fixture
def lagging(under_systemd):
    """A node whose daemon tells systemd of followers only as it stops, with two kinds of them."""
    node, systemd = under_systemd(start=False)
    with_prelude(node, NEVER_TELLS)
    wait_until(lambda: (node.host.root / "run/systemd/system/kubepods-.slice.d").exists())
    mixed = node.run(make_pod("mixed", 2, sidecars={"side": 0.5}))
    return node, systemd, node.run(make_pod("fractional", 0.5)), mixed


def test_a_burst_starts_exclusive_without_a_call_for_them_and_then_costs_each_one(lagging):
    node, systemd, fractional, mixed = lagging
    pool = ALL - mixed.cpus()
    systemd.calls.clear()
    for name in "abc":
        pool -= node.run(make_pod(name, 2)).cpus()
        assert fractional.cpus() == mixed.cpus("side") == pool
    assert {unit(fractional), unit(mixed)}.isdisjoint(name for name, _ in systemd.calls)
    node.daemon.stop()
    assert systemd.calls.count((unit(fractional), "AllowedCPUs")) == 1
    assert systemd.allowed[unit(fractional)] == pool
    assert systemd.allowed[unit(mixed)] == pool | mixed.cpus()


def test_a_reload_after_the_daemon_has_died_keeps_them_in_the_pool(lagging):
    node, systemd, fractional, mixed = lagging
    own, pod = mixed.cpus(), node.run(make_pod("db", 2))
    cpus = pod.cpus()
    node.daemon.kill()
    systemd.reload()
    assert cpus <= systemd.allowed[unit(fractional)], "systemd was told after all"
    assert fractional.cpus() == mixed.cpus("side") == ALL - own - cpus
    assert node.cgroups.effective_cpus(mixed.cgroup) == ALL - cpus


def test_an_older_pool_that_systemd_writes_over_the_file_is_undone_at_once(lagging):
    node, _, fractional, mixed = lagging
    pool = ALL - mixed.cpus() - node.run(make_pod("db", 2)).cpus()
    node.cgroups.write(fractional.cgroup, "cpuset.cpus", ALL)
    wait_until(lambda: fractional.cpus() == pool)
    assert metric(node, "drift_repairs_total") == 0, "it took a self-check"


def test_a_call_for_anything_else_takes_the_present_pool_along(lagging):
    node, systemd, _, mixed = lagging
    cpus = node.run(make_pod("db", 2)).cpus()
    mixed.resize(memory=1 << 30)
    assert systemd.allowed[unit(mixed)] == ALL - cpus


@pytest.mark.parametrize("restart", [False, True])
def test_the_drop_ins_follow_a_pods_own_changes_and_go_with_it(lagging, restart):
    node, systemd, fractional, mixed = lagging
    pod = node.run(make_pod("db", 2))
    if restart:
        node.daemon.restart()
    mixed.resize(cpus=1)
    fractional.resize(cpus=2)
    node.run(make_pod("other", 2))
    cgroups = [each.cgroup for each in (fractional, mixed)]
    before = list(map(node.cgroups.effective_cpus, cgroups))
    assert before[1] == node.shared_cpus() | mixed.cpus()
    node.daemon.kill()
    systemd.reload()
    assert list(map(node.cgroups.effective_cpus, cgroups)) == before
    mixed.delete()
    node.daemon.start()
    assert [each.parent.name for each in drop_ins(node)] == ["nri-cpuset-pool.slice.d"]
    pod.delete()
    node.daemon.stop()
    release_all(load_config(node.config_path))
    assert drop_ins(node) == []


def test_a_lost_drop_in_is_made_again_and_counted(lagging):
    node, *_ = lagging
    node.run(make_pod("db", 2))
    before = drop_ins(node)
    for path in before:
        path.unlink()
    wait_until(lambda: drop_ins(node) == before and metric(node, "drift_repairs_total"))


def test_a_lost_drop_in_that_cannot_be_made_again_leaves_no_other_behind(lagging):
    node, *_ = lagging
    node.run(make_pod("db", 2))
    (own,) = (path for path in drop_ins(node) if "own" in path.name)
    pool = own.parent.parent / "nri-cpuset-pool.slice.d"
    (pool / ".90-nri-cpuset-pool.conf.new").mkdir()  # Writes fail, as when /run is full.
    own.with_name("90-nri-cpuset-pool.conf").unlink()
    wait_until(lambda: drop_ins(node) == [])


def test_a_pool_that_widens_reaches_every_pod_and_then_systemd(under_systemd):
    node, systemd = under_systemd()
    pod = node.run(make_pod("db", 2))
    sharers = [node.run(make_pod(f"f{number}", 0.1)) for number in range(40)]
    pod.delete()
    wait_until(lambda: all(each.cpus() == systemd.allowed[unit(each)] == ALL for each in sharers))
    assert metric(node, "drift_repairs_total") == 0, "it took a self-check"


def test_under_a_systemd_that_can_have_no_drop_ins_a_start_waits_for_their_properties(
    under_systemd,
):
    node, systemd = under_systemd(version="249.11")
    fractional = node.run(make_pod("fractional", 0.5))
    pool = ALL - node.run(make_pod("db", 2)).cpus()
    wait_until(lambda: systemd.allowed[unit(fractional)] == pool)
    assert (fractional.cpus(), drop_ins(node)) == (pool, [])
