from contextlib import suppress
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nri_plugin.allocation import shaping
from nri_plugin.allocation.events import Cause
from nri_plugin.allocation.shape import Role
from nri_plugin.allocation.whole_pod import plan_pod
from nri_plugin.allocation.workload import DeviceHints
from nri_plugin.manifests.shape import shape_of
from nri_plugin.placement.policy import Scope
from nri_plugin.placement.request import Locality, Refusal
from nri_plugin.placement.resources import Resources
from nri_plugin.simulation.manifest import make_pod
from nri_plugin.topology.machine import Machine
from tests.allocation.world import M16, M32, MI, World, cpus, rules


class Shaped(World):
    """A node that knows its pods' specs."""

    def admit(self, manifest, **annotations):
        shape = self.shapes[manifest.name] = shape_of(manifest)
        pod = self.pod(manifest.name, shape.millicpus / 1000, **annotations)
        pod.total = pod.total._replace(memory=manifest.total_limits.memory)
        if manifest.limits:
            self.memory_limits[pod.cgroup] = manifest.limits.memory
        return shape

    def start(self, pod, name, **options):
        size = self.shapes[pod].container(name).size
        return self.run(f"{pod}/{name}", size.millicpus / 1000, size.memory, **options)

    def start_all(self, manifest, **annotations):
        for each in self.admit(manifest, **annotations).containers:
            self.start(manifest.name, each.name)
            if each.role is Role.INIT:
                self.stop(f"{manifest.name}/{each.name}")

    def stop_all(self, pod):
        """Do the first half of `RestartAllContainers`."""
        for key in [key for key in self.running if key.startswith(f"{pod}/")]:
            self.stop(key)

    def exclusive(self, pod):
        claims = self.books.pods[pod].claims.values()
        return {claim.name: len(claim.cpus) for claim in claims if claim.cpus}


def test_a_pod_that_does_not_fit_whole_waits_whole_and_takes_nothing():
    world = Shaped()
    world.run("other", 6)
    world.admit(make_pod("a", {"one": 4, "two": 6}, init={"init": 1}))
    with pytest.raises(Refusal, match=r"requested=6, available=5.*for container two"):
        world.start("a", "init")
    assert (len(world.books.taken), len(world.books.held)) == (6, 0)
    world.delete("other")
    assert len(world.start("a", "init")) == 1


@pytest.mark.parametrize("api", ["there", "away after a restart"])
def test_no_other_pod_takes_the_room_midway(api):
    world = Shaped()
    world.admit(make_pod("a", {"one": 4, "two": 6}, init={"first": 1, "second": 12}))
    shape = world.shapes["a"]
    for each in shape.containers:
        if each.name != "first" and api != "there":
            world.restart()
            world.shapes.pop("a", None)
        world.run(f"a/{each.name}", each.size.whole_cpus, each.size.memory)
        if each.role is Role.INIT:
            world.stop(f"a/{each.name}")
        with pytest.raises(Refusal, match="not enough cpus"):
            world.run("rival", 6)
    assert (world.exclusive("a"), len(world.run("rival", 5))) == ({"one": 4, "two": 6}, 5)


def test_a_plan_lapses_with_its_pod():
    world = Shaped()
    world.admit(make_pod("a", {"one": 2, "two": 12}))
    world.start("a", "one")
    world.delete("a")
    assert len(world.run("b", 15)) == 15


@pytest.mark.parametrize("topology", ["none", "single-numa-node"])
@pytest.mark.parametrize("role", ["cpus", "init"])
def test_a_pass_over_a_large_pod_costs_the_same_for_each_container(monkeypatch, topology, role):
    read, reads = shaping.read_running_options, []

    def count(*arguments):
        reads.append(arguments)
        return read(*arguments)

    monkeypatch.setattr(shaping, "read_running_options", count)
    world, sizes = (
        Shaped(rules(topology=topology, scope=Scope.POD)),
        {f"c{n}": 1 for n in range(40)},
    )
    for each in world.admit(make_pod("a", **{role: sizes})).containers:
        with suppress(Refusal):
            world.start("a", each.name)
    assert 40 <= len(reads) <= 10 * 40


def test_every_container_of_a_pod_that_waits_is_told_why_and_any_may_start_it_later():
    world = Shaped()
    world.run("other", 12)
    world.admit(make_pod("a", {"one": 4, "two": 1}))
    with pytest.raises(Refusal, match="requested=4, available=3;"):
        world.start("a", "one")
    with pytest.raises(Refusal, match=r"requested=4, available=3 \(for container one"):
        world.start("a", "two")
    world.delete("other")
    world.wait(10)
    assert (len(world.start("a", "two")), len(world.books.held)) == (1, 4)


def test_planning_changes_nothing():
    world = Shaped(rules(M32, static_memory=True))
    shape = world.admit(make_pod("a", {"one": 2, "two": 4}, init={"init": 8}))
    before = world.engine.snapshot(), dict(world.books.used)
    plan = plan_pod(world.books, world.pods["a"], shape, {})
    assert [len(each.grant.cpus) for each in plan.containers] == [8, 2, 4]
    assert (world.engine.snapshot(), world.books.used) == before


@pytest.mark.parametrize(
    ("manifest", "exclusive"),
    [
        pytest.param(
            make_pod("a", 4, sidecars={"mesh": None}, pod_cpus=4),
            {"app": 4},
            id="its own CPUs beside a sidecar that has none",
        ),
        pytest.param(
            make_pod("a", None, sidecars={"mesh": None}, init={"init": None}, pod_cpus=4),
            {"app": 4},
            id="where none has any, the app and not the sidecar has the total",
        ),
        pytest.param(
            make_pod("a", {"bare": None, "app": 2}, pod_cpus=6), {"app": 2}, id="in either order"
        ),
    ],
)
def test_pod_level_resources_are_exact_from_the_first_container(manifest, exclusive):
    world = Shaped()
    world.start_all(manifest)
    assert world.exclusive("a") == exclusive
    assert {event.subject.container for event in world.events} == set(exclusive)


def test_a_debug_container_is_shared_and_ends_no_hold():
    world = Shaped()
    world.start_all(make_pod("a", 2, pod_cpus=4))
    before = world.cpus("a")
    world.stop("a")
    assert world.run("a/debug", 4) == M16.online
    assert world.start("a", "app") == before


def test_under_pod_scope_only_exclusive_cpus_count():
    world = Shaped(rules(M32, topology="single-numa-node", scope=Scope.POD))
    world.start_all(make_pod("a", {"shared": 7.5, "one": 6, "two": 10}))
    assert world.cpus("a/one") | world.cpus("a/two") == M32.cpus_by_node[1]


def test_each_container_has_its_own_huge_pages():
    numa = [replace(node, hugepages={2 * MI: 100}) for node in M32.numa.values()]
    machine = Machine("", M32.cpus.values(), numa)
    world = Shaped(rules(machine, topology="single-numa-node", static_memory=True))
    manifest = make_pod("a", {"one": 2, "two": 2}, scalars={"hugepages-2Mi": 128 * MI})
    world.admit(manifest)
    world.pods["a"].hugepages = {"hugepages-2Mi": 256 * MI}
    nodes = {str(machine.nodes_of(world.start("a", name))) for name in ("one", "two")}
    world.restart()
    world.resize("a/one", 4, 64 * MI)
    pages = [each.scalars["hugepages-2Mi"] for each in world.books.used.values()]
    assert (nodes, pages) == ({"0", "1"}, [128 * MI] * 2)


def test_devices_that_show_only_at_a_containers_creation_revise_the_plan():
    world = Shaped(rules(M32, topology="single-numa-node"))
    world.admit(make_pod("a", {"one": 2, "two": 4}))
    world.start("a", "one")
    hints = DeviceHints((Locality("gpu", cpus("1")),))
    assert world.start("a", "two", hints=hints) <= M32.cpus_by_node[1]
    assert not world.books.held


def test_the_runtime_has_the_last_word_on_size():
    world = Shaped()
    world.admit(make_pod("a", {"one": 2, "two": 4}))
    assert [len(world.run(f"a/{name}", 3)) for name in ("one", "two")] == [3, 3]


@pytest.mark.parametrize("restarts", [True, False])
def test_a_container_that_restarts_for_a_resize_gets_the_tightest_fit(restarts):
    world = Shaped(rules(M32))
    manifest = make_pod("a", 1)
    app = replace(manifest.containers[0], restarts_to_resize=restarts)
    world.start_all(replace(manifest, containers=(app,)))
    first = world.cpus("a")
    world.run("filler", 14)
    world.stop("a")
    second = world.run("a", 2)
    assert (second in M32.cores.values(), first <= second) == (restarts, not restarts)


def test_a_plan_that_needs_a_crashed_containers_cpus_takes_them_from_its_hold():
    world = Shaped()
    world.run("crashed", 8)
    world.stop("crashed")
    world.admit(make_pod("a", {"one": 2, "two": 12}))
    world.start("a", "one")
    with pytest.raises(Refusal, match="not enough cpus"):
        world.run("crashed", 8)
    assert len(world.start("a", "two")) == 12


@pytest.mark.parametrize("why", ["the spec is late", "the store is lost"])
def test_a_spec_that_comes_after_an_init_container_ends_its_hold(why):
    world = Shaped(rules(static_memory=True))
    memory = world.books.rules.capacity[0].memory * 2 // 3
    shape = world.admit(make_pod("a", 2, init={"init": 8}, memory=memory))
    if why == "the spec is late":
        del world.shapes["a"]
    world.run("a/init", 8, memory)
    if why == "the store is lost":
        world.restart(keep_store=False)
    world.stop("a/init")
    world.shapes["a"] = shape
    world.run("a/app", 2, memory)
    assert (world.exclusive("a"), len(world.books.held)) == ({"app": 2}, 0)


def test_a_spec_that_comes_midway_leaves_a_pod_the_room_that_pod_scope_kept():
    world = Shaped(rules(M32, topology="single-numa-node", scope=Scope.POD))
    shape = world.admit(make_pod("a", {"one": 2, "two": 8, "three": 4}))
    del world.shapes["a"]
    world.run("a/one", 2)
    world.shapes["a"] = shape
    assert (len(world.start("a", "two")), len(world.books.held)) == (8, 4)
    assert (len(world.start("a", "three")), len(world.books.held)) == (4, 0)


@pytest.mark.parametrize("api", ["there", "away after a restart"])
@pytest.mark.parametrize(("newcomer", "count"), [("mesh", 1), ("debug", 0)])
def test_an_init_container_keeps_its_cpus_beside_a_sidecar_or_debugger(api, newcomer, count):
    world, manifest = Shaped(), make_pod("a", 2, init={"init": 4}, sidecars={"mesh": 1})
    init, mesh, app = manifest.containers
    world.admit(replace(manifest, containers=(mesh, init, app)))
    world.start("a", "mesh")
    before = world.start("a", "init")
    if api != "there":
        world.restart()
        del world.shapes["a"]
    if newcomer == "mesh":
        world.stop("a/mesh")
    world.run(f"a/{newcomer}", count, 64 * MI * count)
    assert before <= world.books.taken
    assert world.exclusive("a")["init"] == 4


def test_memory_that_is_kept_after_a_reboot_refuses_no_plan():
    world = Shaped(rules(static_memory=True))
    memory = world.books.rules.capacity[0].memory // 3
    world.run("gone", 2, 2 * memory)
    del world.pods["gone"]
    world.reboot()
    world.start_all(make_pod("a", {"one": 2, "two": 2}, memory=memory))
    assert world.exclusive("a") == {"one": 2, "two": 2}


@pytest.mark.parametrize("scope", list(Scope))
@pytest.mark.parametrize("wished", [12, 100])
def test_a_resize_that_kubelet_has_not_granted_is_not_planned_for(scope, wished):
    world = Shaped(rules(topology="single-numa-node", scope=scope))
    world.admit(make_pod("a", 2, init={"init": 1}, sidecars={"mesh": 1}))
    world.shapes["a"] = shape_of(make_pod("a", wished, init={"init": 1}, sidecars={"mesh": 1}))
    world.run("a/init", 1)
    world.stop("a/init")
    world.run("a/mesh", 1)
    assert len(world.run("rival", 12)) == 12
    assert len(world.run("a/app", 2)) == 2


@pytest.mark.parametrize("static_memory", [True, False])
def test_a_memory_resize_that_kubelet_has_not_granted_refuses_nothing(static_memory):
    world, manifest = (
        Shaped(rules(static_memory=static_memory)),
        make_pod("a", {"one": 2, "two": 2}),
    )
    one, two = manifest.containers
    huge = replace(two.limits, memory=2**40)
    world.admit(manifest)
    wished = replace(manifest, containers=(one, replace(two, requests=huge, limits=huge)))
    world.shapes["a"] = shape_of(wished)
    assert len(world.start("a", "one")) == 2
    assert len(world.books.held) == (0 if static_memory else 2)
    assert len(world.run("a/two", 2, 64 * MI)) == 2


def test_a_growth_that_kubelet_has_granted_before_the_start_is_planned_for():
    world = Shaped(rules(static_memory=True))
    world.admit(make_pod("a", {"one": 2, "two": 2}))
    grown = make_pod("a", {"one": 2, "two": 4}, memory=128 * MI)
    world.shapes["a"] = shape_of(grown)._replace(granted=True)
    assert (len(world.start("a", "one")), len(world.books.held)) == (2, 4)


def test_an_init_container_that_ran_while_the_daemon_was_away_is_not_planned_for():
    world = Shaped()
    world.run("other", 6)
    world.down = True
    world.admit(make_pod("a", {"one": 2, "two": 2}, init={"init": 12}))
    world.start("a", "init")
    world.stop("a/init")
    world.restart()
    assert (len(world.start("a", "one")), len(world.books.held)) == (2, 2)


@pytest.mark.parametrize("restart", [False, True], ids=["", "through a restart of the daemon"])
def test_a_pod_that_runs_again_has_its_room_throughout_and_then_its_own_cpus(restart):
    world = Shaped()
    world.start_all(make_pod("a", {"one": 2, "two": 4}, init={"first": 1, "second": 10}))
    before = {name: world.cpus(f"a/{name}") for name in ("one", "two")}
    world.keep("a/two", max(before["two"]))
    world.stop_all("a")
    for name in ("first", "second"):
        world.start("a", name)
        world.stop(f"a/{name}")
        if restart:
            world.restart()
        with pytest.raises(Refusal, match="not enough cpus"):
            world.run("rival", 10 if name == "second" else 6)
    assert {name: world.start("a", name) for name in before} == before
    assert world.container("a/two").claim.keep == cpus(str(max(before["two"])))
    assert (world.events[-1].reason, len(world.run("rival", 9))) == (Cause.RESTARTED, 9)


def test_a_pod_that_runs_again_waits_whole_and_keeps_its_holds():
    world = Shaped()
    world.start_all(make_pod("a", 2, init={"first": 1, "second": 10}))
    before = world.cpus("a")
    world.run("other", 8)
    world.stop_all("a")
    with pytest.raises(Refusal, match="for container second: the pod waits as a whole"):
        world.start("a", "first")
    assert world.books.held == before


def test_under_pod_scope_a_pod_that_runs_again_moves_only_if_it_must():
    world = Shaped(rules(M32, topology="single-numa-node", scope=Scope.POD, static_memory=True))
    world.start_all(make_pod("a", 0.5, init={"init": 6}))

    def run_again():
        world.stop_all("a")
        init = world.start("a", "init")
        world.stop("a/init")
        world.start("a", "app")
        return str(M32.nodes_of(init)), str(world.container("a").grant.mems)

    world.run("full", 16)
    assert run_again() == ("0", "0")
    world.run("crowd", 10)
    world.delete("full")
    assert run_again() == ("1", "1")


def test_under_pod_scope_a_crashed_shared_container_keeps_its_memory_node():
    world = Shaped(rules(M32, topology="single-numa-node", scope=Scope.POD, static_memory=True))
    world.start_all(make_pod("a", 0.5, init={"init": 6}))
    world.run("crowd", 12)
    world.stop("a")
    world.start("a", "app")
    assert str(world.container("a").grant.mems) == "0"


def test_under_pod_scope_a_running_sidecar_ties_a_pod_that_runs_again_to_its_nodes():
    world = Shaped(rules(M32, topology="single-numa-node", scope=Scope.POD))
    manifest = make_pod("a", 8, init={"init": 1}, sidecars={"mesh": 1})
    init, mesh, app = manifest.containers
    world.start_all(replace(manifest, containers=(mesh, init, app)))
    world.run("full", 16)
    world.stop_all("a")
    world.start("a", "mesh")
    world.run("crowd", 10)
    world.delete("full")
    with pytest.raises(Refusal, match="keeps it with its pod on node 0"):
        world.start("a", "init")


def test_a_pod_that_runs_again_at_a_refused_size_gets_the_cpus_that_it_had():
    world = Shaped()
    world.start_all(make_pod("a", 2, init={"init": 1}))
    before, world.totals["a"] = world.cpus("a"), 12000
    world.run("other", 8)
    world.stop_all("a")
    world.shapes["a"] = shape_of(make_pod("a", 12, init={"init": 1}))
    world.start("a", "init")
    world.stop("a/init")
    assert world.start("a", "app") == before


def test_a_crashed_container_does_not_take_the_shared_pool_that_a_plan_left():
    world = Shaped(rules(M16, "0", "strict-cpu-reservation"))
    world.run("crashed", 3)
    world.stop("crashed")
    world.admit(make_pod("a", {"one": 2, "two": 10}))
    world.start("a", "one")
    with suppress(Refusal):
        world.run("crashed", 3)
    assert len(world.start("a", "two")) == 10
    assert not world.books.pool & cpus("0")


def test_a_plans_holds_leave_the_shared_cpu_that_an_earlier_plan_needs():
    world = Shaped(rules(M32, "0,16", "strict-cpu-reservation"))
    world.run("other", 2)
    world.admit(make_pod("a", 2, init={"first": 2, "second": 2}))
    world.start("a", "first")
    world.stop("a/first")
    world.admit(make_pod("b", 16, init={"init": 10}))
    world.start("b", "init")
    assert len(world.start("a", "second")) == 2


def test_holds_get_back_what_is_left_of_an_init_containers_cpus():
    world = Shaped()
    world.admit(make_pod("a", {"one": 4, "two": 4}, init={"init": 8}))
    lost = max(world.start("a", "init"))
    world.set_online(M16, M16.online - cpus(str(lost)))
    world.stop("a/init")
    with pytest.raises(Refusal, match="not enough cpus"):
        world.run("rival", 9)
    assert [len(world.start("a", name)) for name in ("one", "two")] == [4, 4]


SIZES = st.sampled_from([0.5, 1, 2, 2, 4, 6])
PODS = st.lists(
    st.tuples(*(st.lists(SIZES, min_size=least, max_size=2) for least in (1, 0, 0))),
    min_size=2,
    max_size=6,
)
NODES = st.sampled_from(
    [
        rules(M32),
        rules(M32, "0,16", "strict-cpu-reservation"),
        rules(M32, "0,16", "full-pcpus-only", topology="restricted"),
        rules(M32, topology="single-numa-node", static_memory=True),
        rules(M32, topology="single-numa-node", scope=Scope.POD, static_memory=True),
        rules(M32, topology="restricted", scope=Scope.POD),
        rules(M32, strategy="kubelet", topology="single-numa-node", static_memory=True),
    ]
)


def _restart_all(world, pod):
    """Run the pod again up to its first init container, and return what is still to start."""
    containers = world.shapes[pod].containers
    roles = [each.role for each in containers]
    if Role.INIT not in roles:
        return []
    world.stop_all(pod)
    rest = roles.index(Role.INIT) + 1
    try:
        for each in containers[:rest]:
            world.start(pod, each.name)
    except Refusal:
        world.delete(pod)
        return []
    return list(containers[rest:])


def _with_pod_level(manifest, chance):
    """Give it pod-level resources, and take some of its containers' own away."""
    whole = manifest.total_limits + Resources(chance.choice([0, 1000]), chance.choice([0, MI]))
    containers = []
    for each in manifest.containers:
        own = chance.choice([each.limits, replace(each.limits, memory=0), Resources()])
        containers.append(replace(each, requests=own, limits=own))
    return replace(manifest, containers=tuple(containers), requests=whole, limits=whole)


@settings(max_examples=300)
@given(NODES, PODS, st.randoms(use_true_random=True))
def test_in_any_order_a_pod_whose_first_container_was_admitted_is_never_refused(node, pods, chance):
    world, queues, begun = Shaped(node), {}, set()
    for number, sizes in enumerate(pods):
        apps, inits, sidecars = (
            {f"{role}{n}": size for n, size in enumerate(each)}
            for role, each in zip("ais", sizes, strict=True)
        )
        memory = chance.choice([MI, 200 * MI])
        manifest = make_pod(f"p{number}", apps, init=inits, sidecars=sidecars, memory=memory)
        manifest = _with_pod_level(manifest, chance) if chance.random() < 0.4 else manifest
        early = [each for each in manifest.containers if each.role is not Role.APP]
        chance.shuffle(early)
        containers = (*early, *manifest.containers[len(early) :])
        shape = world.admit(replace(manifest, containers=containers))
        queues[manifest.name] = list(shape.containers)
    again = {pod for pod in queues if chance.random() < 0.5}
    while queues:
        pod = chance.choice(sorted(queues))
        for key in [key for key in world.running if key.startswith(f"{pod}/i")]:
            world.stop(key) if chance.random() < 0.8 else world.exit(key, visibly=False)
        if chance.random() < 0.1:
            world.restart()
        name = queues[pod].pop(0).name
        if pod in begun:
            world.start(pod, name)
        else:
            with suppress(Refusal):
                world.start(pod, name)
                begun.add(pod)
        if not queues[pod] and pod in begun & again:
            again.remove(pod)
            queues[pod] = _restart_all(world, pod)
        if not (queues[pod] and pod in begun):
            del queues[pod]
    assert not world.books.held
    for uid, pod in world.books.pods.items():
        booked = [claim.grant.memory for claim in pod.claims.values()]
        assert pod.booked_memory == sum(booked) <= world.shapes[uid].memory + len(booked)


@pytest.mark.parametrize(("init", "apps"), [(1, [2]), (1, [8, 2]), (2, [1]), (12, [1, 3])])
def test_a_plan_holds_no_more_than_the_pods_peak(init, apps):
    world = Shaped(rules(M32))
    world.run("small", 5)
    world.run("large", 9)
    sizes = {f"app{number}": size for number, size in enumerate(apps)}
    world.admit(make_pod("a", sizes, init={"init": init}))
    assert len(world.start("a", "init")) == init
    assert len(world.books.taken | world.books.held) == 14 + max(init, sum(apps))


def test_a_resize_that_kubelet_has_not_granted_is_not_in_the_pods_total():
    world = Shaped()
    world.start_all(make_pod("a", {"one": 2, "two": 2}))
    world.books.probe.totals["a"] = 4000
    world.shapes["a"] = shape_of(make_pod("a", {"one": 100, "two": 2}))
    world.stop("a/two")
    world.run("a/two", 2)
    assert world.books.pods["a"].millicpus == 4000


def test_pod_level_huge_pages_go_with_the_exclusive_container():
    numa = [replace(node, hugepages={2 * MI: 100 * node.id}) for node in M32.numa.values()]
    machine = Machine("", M32.cpus.values(), numa)
    world = Shaped(rules(machine, topology="single-numa-node", static_memory=True))
    manifest = make_pod("a", {"side": None, "app": 2}, pod_cpus=4)
    whole = replace(manifest.limits, scalars={"hugepages-2Mi": 128 * MI})
    world.start_all(replace(manifest, requests=whole, limits=whole))
    assert str(world.container("a").grant.mems) == "1"
    assert world.books.used[1].scalars == whole.scalars


@pytest.mark.parametrize("scope", list(Scope))
@pytest.mark.parametrize(
    "limits", [(0, 0, 0), (0, 0.7, 0), (0.1, 0, 0.1), (0.7, 0.7, 0.7)], ids=str
)
def test_containers_that_share_their_pods_memory_need_it_only_once(scope, limits):
    world = Shaped(rules(M32, topology="single-numa-node", scope=scope, static_memory=True))
    node = M32.numa[0].memory_bytes
    world.run("other", 2, node)
    manifest = make_pod("a", {"one": 2, "two": 2}, sidecars={"mesh": 0.5}, memory=0, pod_cpus=6)
    containers = tuple(
        replace(each, limits=replace(each.limits, memory=int(share * node)))
        for each, share in zip(manifest.containers, limits, strict=True)
    )
    whole = replace(manifest.limits, memory=node * 3 // 4)
    world.start_all(replace(manifest, containers=containers, requests=whole, limits=whole))
    world.wait(3)
    assert world.exclusive("a") == {"one": 2, "two": 2}
    assert world.books.used[1].memory == pytest.approx(whole.memory, abs=3)


def test_a_spec_that_comes_midway_does_not_book_the_pods_huge_pages_again():
    numa = [replace(node, hugepages={2 * MI: 100}) for node in M32.numa.values()]
    world = Shaped(rules(Machine("", M32.cpus.values(), numa), static_memory=True))
    pages = {"hugepages-2Mi": 128 * MI}
    shape = world.admit(make_pod("a", 2, sidecars={"mesh": 1}, scalars=pages))
    world.pods["a"].hugepages = pages
    del world.shapes["a"]
    world.run("a/mesh", 1, 64 * MI)
    world.shapes["a"] = shape
    world.start("a", "app")
    assert [each.scalars for each in world.books.used.values() if each.scalars] == [pages]
