import json
import random
from contextlib import suppress
from dataclasses import fields, replace

import pytest

from nri_plugin.allocation.published import NotOurs, Unreadable, read_node, write_node
from nri_plugin.allocation.rules import Rules
from nri_plugin.placement.request import Refusal
from nri_plugin.placement.resources import Resources
from nri_plugin.simulation.manifest import make_pod
from nri_plugin.topology.machine import Machine, NumaNode
from tests.allocation.scheduled import Scheduled
from tests.allocation.world import M8, MI, cpus, rules
from tests.placement.support import SEEDS, case, random_machine


def attributes():
    world = Scheduled(rules(M8, "0", "full-pcpus-only", static_memory=True))
    world.run("a", 2)
    with suppress(Refusal):
        world.run("b", 8)
    return write_node(world.books, "active", {"eth0": [cpus("0")]})


def test_format_1():
    """A change here needs a new FORMAT, unless a reader of this one may ignore it."""
    assert attributes() == {
        "nri-cpuset/format": "1",
        "nri-cpuset/machine": '{"cores":["0,4","1,5","2,6","3,7"],"l3s":{"0":"0-7"},'
        '"nodes":{"0":"0-7"},"sockets":{"0":"0-7"},"distances":{"0":{"0":10}}}',
        "nri-cpuset/rules": '{"reserved":"0","isolated":"","policy":{"options":["full-pcpus-only"],'
        '"topology":"best-effort","scope":"container","prefer_closest":false,'
        '"strategy":"aligned","static_memory":true},"allowed_annotations":{}}',
        "nri-cpuset/room": '{"mode":"active","usable":"0-7","taken":"1,5","resized":"",'
        '"capacity":{"0":[1073741824,{}]},"used":{"0":[1048576,{}]},"groups":[["0",1]]}',
        "nri-cpuset/pods": '{"a":{"cpus":"1,5","memory":{"0":[1048576,{}]},"groups":["0"]}}',
        "nri-cpuset/refused": '[["b","ns","b","SMTAlignmentError",false]]',
        "nri-cpuset/ports": '{"eth0":["0"]}',
    }
    assert read_node(attributes()).refused[0].reason == "SMTAlignmentError"


@pytest.mark.parametrize("seed", SEEDS)
def test_the_machine_and_every_rule_come_back(seed):
    machine = random_machine(random.Random(seed), 6, 6, hybrid=True)
    given = rules(machine, "0", "idle-siblings", "align-by-socket", isolated="1")
    given = replace(given, allowed_annotations={"near": ("a", "b-*")})
    read = Scheduled(given).published().rules
    assert (read.machine.cpus, read.machine.numa) == (machine.cpus, machine.numa)
    for name in {each.name for each in fields(Rules)} - {"machine"}:
        assert getattr(read, name) == getattr(given, name) != getattr(rules(M8, "2"), name)


def test_machines_that_differ_only_in_memory_share_their_tables():
    smaller = Machine("other", M8.cpus.values(), [replace(M8.numa[0], memory_bytes=MI)])
    one, other = (Scheduled(rules(machine)).published() for machine in (M8, smaller))
    assert one.placer is other.placer
    assert other.rules.capacity == {0: Resources(memory=MI)}


def test_a_stopped_container_keeps_its_room_and_a_refused_pod_has_none():
    world = Scheduled()
    held = world.run("crashed", 4)
    world.stop("crashed")
    world.admit(make_pod("refused", 16, init={"init": 1}))
    with pytest.raises(Refusal):
        world.start("refused")
    node = world.published()
    assert node.free == cpus("1-15") - held
    assert list(filter(node.counts, ["crashed", "crash", "refused"])) == ["crashed"]


def test_huge_pages_that_nobody_booked_are_not_offered():
    world = Scheduled(rules(Machine("", M8.cpus.values(), [NumaNode(0, 99 * MI, {}, {2 * MI: 8})])))
    world.free_hugepages = lambda node: {"hugepages-2Mi": 6 * MI}
    assert world.published().used == {0: Resources(scalars={"hugepages-2Mi": 10 * MI})}


def changed(name, **values):
    return {name: json.dumps(json.loads(attributes()[f"nri-cpuset/{name}"]) | values)}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        case("a later format", lambda: {"format": "2"}, "has format '2'"),
        case("not JSON", lambda: {"rules": "{"}, "nri-cpuset/rules .* truncated"),
        case("too long", lambda: {"pods": " " * 300_000}, "longer than 262144"),
        case("a CPU twice", lambda: changed("machine", l3s={0: "0-7", 1: "7"}), "every CPU once"),
        case("a vast core", lambda: changed("machine", cores=["0-8191"]), "more than 16"),
        case("a vast node id", lambda: changed("machine", nodes={10**9: "0-7"}), "< 256|<= 255"),
        case("no cpulist", lambda: changed("room", taken="x"), "'x' is not a number"),
        case("foreign CPUs", lambda: changed("room", usable="0-8"), "does not have"),
    ],
)
def test_what_cannot_be_read_says_why(change, message):
    given = attributes() | {f"nri-cpuset/{name}": text for name, text in change().items()}
    with pytest.raises(Unreadable, match=message):
        read_node(given)


def test_another_publisher_is_told_apart():
    with pytest.raises(NotOurs):
        read_node({"topologyManagerPolicy": "none"})
