import json

import pytest

from nri_plugin.allocation.choice import MAX_CHOICE_LENGTH, read_choice, write_choice
from nri_plugin.manifests.shape import shape_of
from nri_plugin.placement.resources import Resources
from nri_plugin.simulation.manifest import make_pod
from tests.allocation.world import cpus
from tests.placement.support import case

SHAPE = shape_of(make_pod("a", 2, init={"one": 2, "two": 2}, memory=100))


def written(pod="uid", version=1, **containers):
    whole = {"format": version, "pod": pod, "containers": containers}
    return json.dumps(whole, separators=(",", ":"))


def test_a_choice_comes_back_as_it_was_written_and_takes_its_peak():
    text = written(
        one={"cpus": "4-5", "mems": "0", "memory": {"0": [100, {}]}},
        app={"cpus": "2-3", "mems": "0-1", "memory": {"0": [60, {}], "1": [40, {}]}},
    )
    choice = read_choice(text, "uid", SHAPE)
    assert write_choice(choice, "uid") == text
    booking = {0: Resources(memory=100), 1: Resources(memory=40)}
    assert choice.share == (cpus("2-5"), booking, (cpus("0-1"),))


@pytest.mark.parametrize(
    "text",
    [
        case("not JSON", "2-3"),
        case("another pod's", written("other", app={"cpus": "2-3"})),
        case("another format", written(version=2, app={"cpus": "2-3"})),
        case("no such container", written(ghost={"cpus": "2-3"})),
        case("more CPUs than it asks for", written(app={"cpus": "2-4"})),
        case("no cpulist", written(app={"cpus": "3-2"})),
        case("more memory", written(app={"memory": {"0": [60, {}], "1": [60, {}]}})),
        case("negative memory", written(app={"memory": {"0": [-1, {}]}})),
        case("huge pages", written(app={"memory": {"0": [1, {"hugepages-2Mi": 1}]}})),
        case("far apart", written(one={"cpus": "0-1"}, two={"cpus": "2-3"}, app={"cpus": "4-5"})),
        case("too long", written(app={"cpus": "2-3" + " " * MAX_CHOICE_LENGTH})),
        case("too deep", '{"other":' + "[" * 8000 + "]" * 8000 + "}"),
    ],
)
def test_an_unsound_choice_is_ignored(text):
    assert read_choice(text, "uid", SHAPE) is None
