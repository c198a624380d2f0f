import json
from contextlib import suppress

import pytest

from nri_plugin.allocation.shape import Role
from nri_plugin.allocation.workload import Qos
from nri_plugin.kube.verdict import MAX_MESSAGE, Verdict, judge, patience, standing_by
from nri_plugin.manifests.shape import shape_of
from nri_plugin.placement.request import Refusal
from nri_plugin.simulation.manifest import make_pod
from tests.allocation.world import M16, M32, World, rules


class Subject:
    """One pod, `a`, on a node of 16 CPUs."""

    def __init__(self, manifest, machine=M16, **annotations):
        self.world, self.shape = World(rules(machine)), shape_of(manifest)
        self.world.shapes["a"] = self.shape
        self.world.pod("a", self.shape.millicpus / 1000, manifest.qos, **annotations)

    def start(self, *names):
        for each in self.shape.containers:
            if each.name in names or not names:
                self.world.run(f"a/{each.name}", each.size.millicpus / 1000, each.size.memory)
                if each.role is Role.INIT:
                    self.world.stop(f"a/{each.name}")
        return self

    def verdict(self, expected=False):
        books = self.world.books
        return judge(books, books.pods["a"], self.shape, expected=expected)

    def state(self, expected=False):
        verdict = self.verdict(expected)
        return verdict and (verdict.exclusive, verdict.reason)


def test_it_names_the_cpus_and_numa_nodes_of_long_running_exclusive_containers():
    manifest = make_pod("a", {"app": 16, "log": 0.5}, init={"init": 1}, sidecars={"proxy": 1})
    pod = Subject(manifest, M32).start()
    app, proxy = pod.world.cpus("a/app"), pod.world.cpus("a/proxy")
    assert pod.verdict() == (
        True,
        "Pinned",
        f"proxy: CPUs {proxy} on NUMA node 0. app: CPUs {app} on NUMA node 1",
        json.dumps({"proxy": str(proxy), "app": str(app)}, separators=(",", ":")),
    )


def test_it_is_false_and_constant_until_the_last_container_that_asks_is_created():
    pod = Subject(make_pod("a", {"one": 2, "two": 2}, init={"init": 1}))
    seen = {pod.verdict(), pod.start("init").verdict(), pod.start("one").verdict()}
    assert [each.headline for each in seen] == [(False, "Starting", "")]
    assert pod.start("two").state() == (True, "Pinned")


@pytest.mark.parametrize(
    ("manifest", "annotations"),
    [
        pytest.param(make_pod("a", 1.5), {}, id="a fraction"),
        pytest.param(make_pod("a", 2, Qos.BURSTABLE), {}, id="not Guaranteed"),
        pytest.param(make_pod("a", 2), {"exclusive": "false"}, id="opted out"),
    ],
)
def test_a_pod_that_asks_for_none_has_a_verdict_only_if_one_is_expected(manifest, annotations):
    pod = Subject(manifest, **annotations)
    assert pod.verdict() is pod.start().verdict() is None
    assert pod.state(expected=True) == (False, "NotRequested")


def test_containers_that_inherit_the_pods_size_do_not_close_the_gate():
    pod = Subject(make_pod("a", {"app": 2, "log": None}, sidecars={"mesh": None}, pod_cpus=3))
    assert pod.start().state() == (True, "Pinned")
    assert list(json.loads(pod.verdict().cpus)) == ["app"]


def test_a_sole_container_shows_the_cpus_that_it_inherits():
    pod = Subject(make_pod("a", None, pod_cpus=2))
    assert pod.state(expected=True) == (False, "Starting")
    assert pod.start().state() == (True, "Pinned")


def test_a_pod_whose_init_container_alone_asks_is_true_once_it_runs():
    pod = Subject(make_pod("a", 0.5, init={"init": 2}))
    assert pod.start("init").state() == (False, "Starting")
    assert pod.start("app").verdict().headline == (True, "InitContainersOnly", "")


@pytest.mark.parametrize(
    ("manifest", "annotations", "reason"),
    [
        pytest.param(make_pod("a", 20), {}, "NotEnoughCPUs", id="no room"),
        pytest.param(make_pod("a", 20, init={"init": 0.5}), {}, "NotEnoughCPUs", id="whole pod"),
        pytest.param(make_pod("a", 2), {"near": ""}, "BadAnnotation", id="an annotation"),
        pytest.param(make_pod("a", 1.5), {"exclusive": "required"}, "ExclusiveRequired", id="1.5"),
    ],
)
def test_a_refusal_is_the_reason(manifest, annotations, reason):
    pod = Subject(manifest, **annotations)
    with pytest.raises(Refusal) as refusal:
        pod.start()
    assert pod.verdict().headline == (False, reason, "")
    assert refusal.value.problem in pod.verdict().message


@pytest.mark.parametrize(
    ("count", "reason", "said"),
    [(20, "ResizeRefused", "refused (NotEnoughCPUs)"), (1, "ResizeDelayed", "is put off until")],
)
def test_a_refused_or_delayed_resize_leaves_it_true(count, reason, said):
    pod = Subject(make_pod("a", 2), scale_down_delay="10s").start()
    before, pod.shape = pod.verdict(), shape_of(make_pod("a", count))
    with pytest.raises(Refusal):
        pod.world.resize("a", count)
    assert pod.verdict().headline == (True, reason, before.cpus)
    assert said in pod.verdict().message


def test_a_shared_neighbours_wish_for_whole_cpus_leaves_it_true():
    pod = Subject(make_pod("a", {"app": 2, "log": 0.5})).start()
    before, pod.shape = pod.verdict(), shape_of(make_pod("a", {"app": 2, "log": 20}))
    assert pod.verdict() == before
    with pytest.raises(Refusal):
        pod.world.resize("a/log", 20)
    assert pod.verdict().headline == (True, "ResizeRefused", before.cpus)


def test_a_crash_changes_nothing_until_the_cpus_go_to_another_pod():
    pod = Subject(make_pod("a", 8)).start()
    before = pod.verdict()
    pod.world.stop("a")
    assert pod.verdict() == before
    pod.world.run("other", 14)
    assert pod.verdict().cpus == ""
    with suppress(Refusal):
        pod.start()
    assert pod.state() == (False, "NotEnoughCPUs")


def test_a_container_that_runs_shared_for_want_of_room_is_false_until_it_is_pinned():
    pod = Subject(make_pod("a", 4))
    pod.world.run("other", 14)
    pod.world.down = True
    pod.start().world.restart()
    assert pod.verdict().headline == (False, "RunsShared", "")
    assert "asks for 4 CPUs" in pod.verdict().message
    pod.world.delete("other")
    assert pod.state() == (True, "Pinned")


def test_the_message_is_one_bounded_line():
    pod = Subject(make_pod("a", {f"{'c' * 60}{n}": 1 for n in range(14)}), **{"x\n" * 50: "1"})
    pod.world.down = True
    pod.start().world.restart()
    verdict = pod.verdict()
    assert (verdict.reason, len(verdict.message)) == ("Degraded", MAX_MESSAGE)
    assert verdict.message.isprintable()
    assert len(json.loads(verdict.cpus)) == 14


PINNED = Verdict(True, "Pinned", "", '{"app":"2"}')
REFUSED = Verdict(False, "NotEnoughCPUs", "available=1")
STARTING = Verdict(False, "Starting", "")
STUCK = PINNED._replace(reason="ResizeRefused")


def test_a_standby_neither_opens_nor_closes_a_gate():
    verdicts = [standing_by(each) for each in (PINNED, REFUSED, None)]
    assert [each.exclusive for each in verdicts] == [True, False, False]


@pytest.mark.parametrize(
    ("shown", "wanted", "waits"),
    [
        pytest.param(None, PINNED, False, id="pinned"),
        pytest.param(PINNED, REFUSED, False, id="refused"),
        pytest.param(PINNED, STUCK, False, id="a resize is refused"),
        pytest.param(STUCK, PINNED._replace(cpus='{"app":"2-3"}'), False, id="resized"),
        pytest.param(PINNED, STARTING, False, id="a new sandbox"),
        pytest.param(None, STARTING, True, id="an ordinary start"),
        pytest.param(REFUSED, STARTING, True, id="a restart forgot the refusal"),
        pytest.param(STUCK, PINNED, True, id="a restart forgot the refused resize"),
        pytest.param(REFUSED, REFUSED._replace(message="available=2"), True, id="other figures"),
    ],
)
def test_only_what_may_soon_be_outdated_waits(shown, wanted, waits):
    assert bool(patience(shown, wanted)) == waits
