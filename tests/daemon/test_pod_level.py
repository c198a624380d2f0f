"""Pod-level resources, as kubelet sends them: no pod gets more than its total."""

import pytest

from nri_plugin.manifests.cri import Cfs
from nri_plugin.simulation.kubelet import StandInKubelet
from nri_plugin.simulation.manifest import make_pod
from tests.allocation.world import M16
from tests.daemon.support import status, wait_until

PERIOD = 100_000
NO_QUOTAS = Cfs(enabled=False)


def exclusive(node):
    rows = status(node)["containers"]
    return {each["container"]: each["cpus"] for each in rows if each["exclusive"]}


def degraded(node):
    return [each["container"] for each in status(node)["containers"] if each["problem"]]


def restart(node, keep_store=True):
    node.daemon.stop()
    for path in () if keep_store else (*node.run_dir.glob("state.db*"), *node.state_dir.glob("*")):
        path.unlink()
    node.daemon.start()


@pytest.mark.parametrize(
    ("containers", "pinned"),
    [
        pytest.param({"app": 2, "side": None}, {"app": 2}, id="the sidecar comes second"),
        pytest.param({"side": None, "app": 2}, {"app": 2}, id="a guess is taken back"),
        pytest.param({"side": None, "app": 3.5}, {}, id="beside a fraction nobody is pinned"),
        pytest.param({"side": None, "app": 4}, {"app": 4}, id="its own memory tells the app"),
        pytest.param({"a": None, "b": None, "app": 1}, {"app": 1}, id="two without resources"),
        pytest.param({"app": (1, 2)}, {}, id="a limit above the request"),
        pytest.param({"app": (1, None)}, {}, id="a request and an inherited limit"),
        pytest.param({"app": 2, "side": (1, None)}, {"app": 2}, id="a neighbour that may burst"),
    ],
)
@pytest.mark.parametrize("daemon", ["running", "away"])
def test_only_own_whole_cpus_are_exclusive_and_the_pod_keeps_its_quota(
    make_node, containers, pinned, daemon
):
    node = make_node(start=daemon == "running")
    pod = node.run(make_pod("p", containers, pod_cpus=4))
    if daemon == "away":
        node.daemon.start()
    placed = exclusive(node)
    assert {name: len(pod.cpus(name)) for name in placed} == pinned
    for keep_store in (True, False):
        assert (exclusive(node), degraded(node)) == (placed, [])
        assert node.cgroups.quota(pod.cgroup) == 4 * PERIOD
        assert all(pod.cpus(name) == node.shared_cpus() for name in containers.keys() - placed)
        restart(node, keep_store)
    assert exclusive(node) == placed


def test_three_such_pods_fit_where_their_totals_do(node):
    pods = [node.run(make_pod(name, {"side": None, "app": 2}, pod_cpus=4)) for name in "abc"]
    assert [len(pod.cpus()) for pod in pods] == [2, 2, 2]


@pytest.mark.parametrize(
    "total", [4, 6], ids=["as created", "after a resize that we never heard of"]
)
def test_a_debug_container_runs_shared_and_the_quota_goes_with_it(node, total):
    annotations = {"nri-cpuset/exclusive": "required"}
    pod = node.run(make_pod("p", {"one": 2, "two": 2}, pod_cpus=4, annotations=annotations))
    before = exclusive(node)
    assert pod.quota("one") is None
    pod.resize_pod(cpus=total)
    assert pod.debug()
    assert (exclusive(node), pod.cpus("debugger")) == (before, node.shared_cpus())
    assert pod.quota("one") == total * PERIOD
    pod.stop_container("debugger")
    assert pod.quota("one") is None


@pytest.mark.parametrize("app", [2, None], ids=["own CPUs", "the total"])
def test_a_debug_container_that_shows_an_earlier_total_is_not_pinned_by_a_restart(node, app):
    pod = node.run(make_pod("p", app, pod_cpus=8))
    pod.debug()
    pod.resize_pod(cpus=3)
    before = exclusive(node)
    restart(node, keep_store=False)
    assert (exclusive(node), pod.quota()) == (before, 3 * PERIOD)


def test_a_debug_container_that_was_pinned_on_a_guess_does_not_outlast_the_total(node):
    pod = node.run(make_pod("p", None, pod_cpus=6))
    pod.stop_container("app")
    pod.debug()
    assert pod.resize_pod(cpus=0.5)
    pod.start()
    wait_until(lambda: node.shared_cpus() == M16.online)


@pytest.mark.parametrize("fail", [False, True], ids=["in its notice", "failed"])
def test_a_debug_container_that_comes_during_a_shrink_takes_nothing_from_the_app(node, fail):
    annotations = {} if fail else {"nri-cpuset/scale-down-delay": "60s"}
    pod = node.run(make_pod("p", None, pod_cpus=4, annotations=annotations))
    before = exclusive(node)
    assert not pod.resize_pod(cpus=2, fail=fail)
    assert pod.debug()
    assert (exclusive(node), degraded(node)) == (before, [])


def test_a_debug_container_takes_nothing_from_an_app_that_restarted_at_a_refused_size(make_node):
    config = {"memoryManagerPolicy": "Static", "topologyManagerPolicy": "single-numa-node"}
    node = make_node("small-2s-12", config)
    too_much = node.machine.numa[0].memory_bytes * 5 // 4
    pod = node.run(make_pod("p", None, pod_cpus=2))
    assert not pod.resize_pod(cpus=1, memory=too_much)
    pod.restart("app")
    assert degraded(node) == ["app"]
    pod.debug()
    assert "debugger" not in pod.refusals
    assert pod.cpus("debugger") == node.shared_cpus()


def test_a_debugger_is_known_by_a_total_that_the_pods_weight_gives_only_roughly(node):
    pod = node.run(make_pod("p", {"app": 1, "side": 0.5}, pod_cpus=4))
    pod.resize_pod(cpus=2.5)
    node.reconnect()
    pod.debug()
    assert pod.quota() == 2.5 * PERIOD


def test_a_sidecar_is_not_pinned_while_the_app_is_down(node):
    pod = node.run(make_pod("p", {"side": None, "app": 2}, pod_cpus=4))
    before = pod.cpus()
    pod.stop_container("app")
    pod.restart("side")
    assert exclusive(node) == {}
    pod.start()
    assert pod.cpus() == before


@pytest.mark.parametrize("change", [{"cpus": 4}, {"memory": 1 << 30}], ids=["cpus", "memory"])
@pytest.mark.parametrize("cfs", [Cfs(), NO_QUOTAS], ids=["quotas", "no quotas"])
def test_a_restart_after_a_pod_level_resize_moves_nothing(make_node, change, cfs):
    node = make_node(cfs=cfs)
    pod = node.run(make_pod("p", None, pod_cpus=2))
    first = pod.cpus()
    assert pod.resize_pod(**change)
    resized = pod.cpus()
    assert (len(resized), first <= resized) == (change.get("cpus", 2), True)
    for keep_store in (True, False):
        restart(node, keep_store)
        assert (pod.cpus(), pod.quota()) == (resized, None)


def test_a_restart_keeps_the_resized_quota_of_a_pod_that_needs_one(node):
    pod = node.run(make_pod("p", {"one": None, "two": None}, pod_cpus=2))
    pod.resize_pod(cpus=4)
    for keep_store in (True, False):
        restart(node, keep_store)
        assert (len(pod.cpus("one")), pod.quota("one")) == (4, 4 * PERIOD)
        assert (list(exclusive(node)), degraded(node)) == (["one"], ["two"])


def test_a_container_that_may_burst_is_not_pinned_by_a_resize_and_a_restart(node):
    pod = node.run(make_pod("p", (1, None), pod_cpus=4))
    pod.resize_pod(cpus=6)
    restart(node)
    assert (pod.cpus(), pod.quota()) == (M16.online, 6 * PERIOD)


def test_a_container_whose_inherited_limit_grows_past_its_request_joins_the_pool(node):
    pod = node.run(make_pod("p", (2, None), pod_cpus=2))
    assert len(pod.cpus()) == 2
    pod.resize_pod(cpus=4)
    assert (pod.cpus(), pod.quota()) == (M16.online, 4 * PERIOD)


def test_without_quotas_a_pod_level_shrink_is_read_from_the_pods_cgroup(make_node):
    node = make_node(cfs=NO_QUOTAS)
    pod = node.run(make_pod("p", None, pod_cpus=6))
    first = pod.cpus()
    pod.resize_pod(cpus=2)
    wait_until(lambda: len(pod.cpus()) == 2)
    assert pod.cpus() <= first


def test_without_quotas_a_shrink_to_almost_nothing_gives_the_cpus_back(make_node):
    node = make_node(cfs=NO_QUOTAS)
    pod = node.run(make_pod("p", 6))
    pod.resize(cpus=0.001)
    wait_until(lambda: pod.cpus() == M16.online)


def test_without_quotas_a_container_with_only_a_request_runs_shared(make_node):
    node = make_node(cfs=NO_QUOTAS)
    assert node.run(make_pod("p", (1, None), pod_cpus=4)).cpus() == M16.online


@pytest.mark.parametrize("cfs", [Cfs(), NO_QUOTAS, Cfs(period_us=10_000)], ids=str)
def test_an_ordinary_pod_is_never_taken_for_one_with_pod_level_resources(make_node, cfs):
    node = make_node(cfs=cfs)
    pod = node.run(make_pod("p", {"one": 2, "two": 1}, init={"init": 3}, sidecars={"tiny": 0.001}))
    for name in ("one", "two"):
        pod.resize(name, cpus=4)
    pod.debug()
    placed = exclusive(node)
    for keep_store in (True, False):
        restart(node, keep_store)
        assert (exclusive(node), degraded(node)) == (placed, [])
        assert [(len(pod.cpus(name)), pod.quota(name)) for name in placed] == [(4, None)] * 2


@pytest.mark.parametrize("then", ["a restart", "a lost store", "a debugger"])
def test_a_container_that_was_resized_while_down_keeps_its_own_size(node, then):
    pod = node.run(make_pod("p", {"one": 2, "two": 2}))
    pod.stop_container("one")
    pod.resize("one", cpus=4)
    pod.start()
    placed = exclusive(node)
    pod.debug() if then == "a debugger" else restart(node, then == "a restart")
    assert (exclusive(node), len(pod.cpus("one")), pod.quota("one")) == (placed, 4, None)


def test_a_container_that_outgrew_its_whole_pod_while_down_is_not_taken_for_a_debugger(node):
    pod = node.run(make_pod("p", {"one": 2, "two": 2}))
    pod.stop_container("one")
    pod.resize("one", cpus=6, memory=1 << 30)
    pod.start()
    restart(node)
    assert len(pod.cpus("one")) == 6


def test_a_guess_goes_back_when_a_neighbour_grows(node):
    pod = node.run(make_pod("p", {"side": None, "app": 0.001}, pod_cpus=7))
    assert pod.resize(cpus=7)
    assert (list(exclusive(node)), pod.quota()) == (["app"], 7 * PERIOD)


def test_a_debugger_gives_way_to_the_crashed_container_that_it_came_for(node):
    pod = node.run(make_pod("p", None, pod_cpus=4))
    before = exclusive(node)
    pod.stop_container()
    pod.debug()
    pod.start()
    assert exclusive(node) == before


def test_a_container_that_got_a_request_while_down_has_its_own_cpus(node):
    pod = node.run(make_pod("p", {"one": None, "two": None}, pod_cpus=4))
    pod.stop_container("two")
    pod.apply(make_pod("p", {"one": None, "two": 2}, pod_cpus=4))
    pod.start()
    assert (list(exclusive(node)), pod.quota("two")) == (["two"], 4 * PERIOD)


def test_without_the_pods_weight_its_first_total_gives_a_debugger_away(node):
    pod = node.run(make_pod("p", 3, pod_cpus=8))
    pod.resize(cpus=5)
    (node.cgroups.root / pod.cgroup / "cpu.weight").unlink()
    pod.debug()
    assert list(exclusive(node)) == ["app"]


def test_without_quotas_a_pod_that_started_in_an_outage_is_pinned(make_node):
    node = make_node(cfs=NO_QUOTAS, start=False)
    pod = node.run(make_pod("p", 2, init={"init": 4}))
    node.daemon.start()
    assert len(pod.cpus()) == 2


@pytest.mark.parametrize("total", [2, 6])
@pytest.mark.parametrize("how", ["restart_all", "restart"])
def test_a_sidecar_that_comes_back_at_another_total_stays_shared(node, total, how):
    pod = node.run(make_pod("p", 2, sidecars={"side": None}, pod_cpus=4))
    assert not pod.resize_pod(cpus=total, fail=True)
    pod.restart_all() if how == "restart_all" else pod.restart("side")
    assert list(exclusive(node)) == ["app"]


def test_a_wrong_guess_in_a_failed_shrink_is_taken_back_when_it_ends(node):
    pod = node.run(make_pod("p", 2, init={"init": 1}, sidecars={"side": None}, pod_cpus=8))
    assert not pod.resize_pod(cpus=3, fail=True)
    node.daemon.kill()
    for path in node.run_dir.glob("state.db*"):
        path.unlink()
    pod.restart_all()
    node.daemon.start()
    assert pod.resize_pod(cpus=3)
    wait_until(lambda: list(exclusive(node)) == ["app"])
    wait_until(lambda: node.cgroups.quota(pod.cgroup) == 300_000)


def test_a_container_that_comes_to_burst_beside_a_debugger_brings_the_pods_quota_back(node):
    pod = node.run(make_pod("p", {"app": (1, None)}, pod_cpus=3))
    assert not pod.resize_pod(cpus=1, fail=True)
    pod.restart_all()
    pod.debug()
    assert pod.resize_pod(cpus=4)
    wait_until(lambda: node.cgroups.quota(pod.cgroup) == 400_000)


@pytest.mark.parametrize(
    ("total", "config", "annotations"),
    [
        pytest.param(5, {"cpuManagerPolicyOptions": {"full-pcpus-only": "true"}}, {}, id="odd"),
        pytest.param(16, {}, {}, id="too large"),
        pytest.param(4.5, {}, {"nri-cpuset/exclusive": "required"}, id="a fraction"),
    ],
)
def test_a_sidecar_that_is_refused_the_pods_total_runs_shared(
    make_node, total, config, annotations
):
    node, sidecars = make_node(config=config), {"mesh": None, "logs": None}
    with StandInKubelet(node.host.root / "var/lib/kubelet") as kubelet:
        kubelet.admit("default", "p", {"mesh": {}, "logs": {}, "app": {}})
        pod = node.run(make_pod("p", 4, sidecars=sidecars, pod_cpus=total, annotations=annotations))
        wait_until(lambda: pod.start() or pod.is_running())
    for keep_store in (True, False):
        assert (list(exclusive(node)), len(pod.cpus()), degraded(node)) == (["app"], 4, [])
        assert pod.quota("mesh") == total * PERIOD
        restart(node, keep_store)


@pytest.mark.parametrize(
    "manifest",
    [
        pytest.param(make_pod("p", 16), id="alone"),
        pytest.param(make_pod("p", 2, init={"init": 16}), id="an init container"),
        pytest.param(make_pod("p", 1, sidecars={"side": 16}), id="a sidecar of its own size"),
        pytest.param(make_pod("p", {"a": None, "b": None}, pod_cpus=16), id="it holds nobody up"),
    ],
)
def test_other_containers_stay_refused(node, manifest):
    with StandInKubelet(node.host.root / "var/lib/kubelet") as kubelet:
        listed = {each.name: {} for each in manifest.containers if each.name != "init"}
        kubelet.admit("default", "p", listed)
        pod = node.run(manifest)
        wait_until(lambda: kubelet.calls)
        for _ in range(3):
            pod.start()
    assert not pod.containers


@pytest.mark.parametrize("memory", [100 << 20, 1 << 30], ids=["less memory", "more memory"])
@pytest.mark.parametrize("store", ["kept", "lost"])
def test_a_pod_whose_memory_was_resized_gets_no_more_than_its_total(node, memory, store):
    pod = node.run(make_pod("p", 2, sidecars={"side": None}, pod_cpus=4))
    assert pod.resize_pod(memory=memory)
    assert not pod.resize_pod(cpus=3, fail=True)
    assert pod.restart("side")
    restart(node, keep_store=store == "kept")
    assert list(exclusive(node)) == ["app"]
