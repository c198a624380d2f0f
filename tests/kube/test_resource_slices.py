import pytest

from nri_plugin.kube.resource_slices import MOST_DEVICES, MOST_SLICES, Place, ResourceSlices
from tests.kube.slices import NUMA, PCI, device, kept, publish

ADDRESS = "0000:3b:00.0"


@pytest.fixture
def slices():
    return ResourceSlices()


def nodes(slices, *names):
    return [(place := slices.place(device(name))) and place.numa_node for name in names]


@pytest.mark.parametrize(
    ("attributes", "place"),
    [
        pytest.param({PCI: ADDRESS, NUMA: 1}, Place(ADDRESS, 1), id="the standard names"),
        pytest.param({NUMA: 0}, Place("", 0), id="node 0 is a node"),
        pytest.param({NUMA: [3, 2]}, Place("", 3), id="a list starts with the device's node"),
        pytest.param({"numaNode": 1}, Place("", 1), id="a name without a domain"),
        pytest.param({"dra.net/pciAddress": ADDRESS}, Place(ADDRESS, None), id="a driver's own"),
        pytest.param({"dra.net/numaNode": 0, NUMA: 1}, Place("", 1), id="the standard name wins"),
        pytest.param({NUMA: -1}, None, id="no affinity"),
        pytest.param({NUMA: 1 << 62}, None, id="an impossible node"),
        pytest.param({NUMA: "1", PCI: 1}, None, id="values of another type"),
        pytest.param({"index": 1, "model": "A100"}, None, id="other attributes"),
    ],
)
def test_attributes(slices, attributes, place):
    publish(slices, {"a": attributes})
    assert slices.place(device("a")) == place
    assert slices.any_placed == bool(place)


def test_a_name_is_unique_only_in_its_drivers_pool(slices):
    publish(slices, {"a": {NUMA: 1}}, "one")
    publish(slices, {"a": {NUMA: 2}}, "two", generation=5, pool="other")
    publish(slices, {"a": {NUMA: 3}}, "three", generation=9, driver="dra.net")
    wanted = device("a"), device("a", pool="other"), device("a", driver="dra.net")
    assert [slices.place(each).numa_node for each in wanted] == [1, 2, 3]


def test_only_the_newest_generation_of_a_pool_counts(slices):
    publish(slices, {"a": {NUMA: 0}}, "one")
    publish(slices, {"b": {NUMA: 0}}, "two")
    assert nodes(slices, "a", "b") == [0, 0]
    publish(slices, {"a": {NUMA: 1}}, "three", generation=2)
    publish(slices, {"a": {NUMA: 0}}, "one")
    assert nodes(slices, "a", "b") == [1, None]
    publish(slices, {"b": {NUMA: 1}}, "two", generation=2)
    assert nodes(slices, "a", "b") == [1, 1]
    publish(slices, {}, "four", generation=3)
    assert nodes(slices, "a", "b") == [None, None]


def test_slices_go_by_a_deletion_or_a_new_list(slices):
    slices.replace({"one": kept({"a": {NUMA: 0}}), "two": kept({"b": {NUMA: 1}})})
    assert nodes(slices, "a", "b") == [0, 1]
    slices.change("one", None)
    assert nodes(slices, "a", "b") == [None, 1]
    slices.replace({})
    assert (nodes(slices, "b"), slices.any_placed) == ([None], False)


@pytest.mark.parametrize(("count", "size"), [(MOST_SLICES, 1), (MOST_DEVICES // 128, 128)])
def test_slices_past_a_limit_are_ignored_until_there_is_room(slices, caplog, count, size):
    made = {
        str(number): kept({f"{number}-{each}": {NUMA: 1} for each in range(size)})
        for number in range(count + 2)
    }
    slices.replace(made)
    assert nodes(slices, f"{count - 1}-0", f"{count}-0") == [1, None]
    assert len(caplog.records) == 1
    slices.change("0", None)
    slices.change(str(count), made[str(count)])
    assert nodes(slices, f"{count}-0") == [1]
