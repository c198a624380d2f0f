import re

import pytest

from nri_plugin.allocation.events import Kind
from nri_plugin.allocation.workload import Qos
from nri_plugin.monitoring.counters import NAMESPACE, REASONS
from nri_plugin.simulation.manifest import make_pod
from nri_plugin.wording import printable
from tests.monitoring.support import HOSTILE, REPOSITORY, samples, series


def above_zero(values):
    return {key: value for key, value in values.items() if value}


def test_gauges_follow_the_books(make_node):
    node = make_node("small-2s-12")
    db = node.run(make_pod("db", 6))
    node.run(make_pod("web", 1.5, Qos.BURSTABLE))
    node.run(make_pod("crashed", 2)).stop_container()
    assert series(node, "exclusive_cpus", "numa_node") == {"0": 0, "1": 6}
    assert series(node, "free_cpus", "numa_node") == {"0": 5, "1": 0}
    sizes = {"shared": 6, "reserved": 1, "held": 2, "shared_requested": 1.5}
    assert {name: series(node, f"{name}_cpus")[""] for name in sizes} == sizes
    blocks = series(node, "largest_free_block_cpus", "level")
    assert blocks == {"core": 2, "l3": 5, "numa_node": 5, "socket": 5}
    assert series(node, "containers", "pool") == {"exclusive": 1, "shared": 1}
    assert series(node, "container_cpuset_info", "pod", "cpus") == {f"db {db.cpus()}": 1}
    db.delete()
    assert series(node, "container_cpuset_info") == {}


def test_counters_start_at_zero_and_count_repeats(make_node):
    node = make_node("small-2s-12")
    before = series(node, "allocation_events_total", "event", "reason")
    assert set(before.values()) == {0}
    db = node.run(make_pod("db", 2))
    for cpus in (6, 2, 99, 99):
        db.resize(cpus=cpus)
    db.delete()
    after = series(node, "allocation_events_total", "event", "reason")
    assert after.keys() == before.keys()
    assert above_zero(after) == {
        "allocated Created": 1,
        "grown Resized": 1,
        "shrunk Resized": 1,
        "resize_refused NotEnoughCPUs": 2,
        "released Stopped": 1,
    }
    # Six CPUs would fit one node, but not the one with the reserved CPU, where it started.
    aligned = series(node, "alignments_total", "boundary", "aligned")
    assert (aligned["numa_node true"], aligned["numa_node false"]) == (2, 1)
    assert series(node, "request_duration_seconds_count", "method")["UpdateContainer"] == 4
    assert series(node, "request_duration_seconds_bucket", "method", "le")["Configure +Inf"] == 1


def test_a_refusal_ages_until_it_is_overcome(node):
    first, second = node.run(make_pod("first", 10)), node.run(make_pod("second", 10))
    labels = ("container_refused_seconds", "pod", "operation", "reason")
    earlier = series(node, *labels)["second create NotEnoughCPUs"]
    second.start()
    assert series(node, *labels)["second create NotEnoughCPUs"] > earlier
    first.delete()
    second.start()
    assert series(node, *labels) == {}


def test_a_container_that_could_not_be_pinned_is_degraded(make_node):
    node = make_node(start=False)
    node.run(make_pod("big", 99))
    node.daemon.start()
    assert series(node, "degraded_containers") == {"": 1}


def test_names_are_text_and_namesakes_are_one_series(node):
    for _ in range(2):
        node.run(make_pod(HOSTILE, 99))
    refused = [each for each in samples(node) if each.name.endswith("refused_seconds")]
    assert [each.labels["pod"] for each in refused] == [printable(HOSTILE)]


def test_every_kind_of_event_has_its_series():
    assert set(REASONS) == set(Kind)


def test_the_docs_list_every_metric_with_its_type_and_labels(node):
    node.run(make_pod("db", 2))
    node.run(make_pod("big", 99))
    types = dict(re.findall(rf"^# TYPE {NAMESPACE}_(\w+) (\w+)", node.http_get()[1], re.MULTILINE))
    labels = {each.name.removesuffix("_sum"): set(each.labels) for each in samples(node)}
    page = (REPOSITORY / "docs/metrics.md").read_text()
    rows = re.findall(
        r"^\| `(\w+)(?:\{(.*?)\})?` \| (counter|gauge|histogram) ", page, re.MULTILINE
    )
    documented = {name: (kind, set(re.findall(r"\w+", listed))) for name, listed, kind in rows}
    assert documented == {
        name: (kind, labels[f"{NAMESPACE}_{name}"]) for name, kind in types.items()
    }
    for kind in Kind:
        assert f"\n| `{kind}` |" in page
    rules = (REPOSITORY / "deploy/alerts.yaml").read_text()
    assert set(re.findall(r"NriCpuset\w+", page)) == set(re.findall(r"NriCpuset\w+", rules))
    kubelet = page.partition("## From kubelet")[2].partition("\n## ")[0]
    ours = re.findall(r"\| `(?:sum\(|1000 \* sum\()?(\w+)[^|]*\|$", kubelet, re.MULTILINE)
    assert ours
    assert set(ours) <= types.keys()


@pytest.mark.parametrize("containerd", ["1.7.24", "2.1.9", "2.3.0"])
def test_a_start_is_timed_under_its_own_name_however_the_runtime_sends_it(make_node, containerd):
    node = make_node(containerd=containerd)
    node.run(make_pod("db", 2))
    assert series(node, "request_duration_seconds_count", "method")["StartContainer"] == 1
