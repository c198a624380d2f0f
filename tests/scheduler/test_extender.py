"""The real extender between the real kube-scheduler and real daemons."""

import signal
import time
from collections import Counter

import httpx2
import pytest
from prometheus_client.parser import text_string_to_metric_families

from benchmarks import fleet, scheduling
from benchmarks.scheduling import EVERYTHING, FOUR_BY_TWENTY, STRICT, Churn
from nri_plugin.allocation.choice import CHOICE_ANNOTATION
from nri_plugin.allocation.workload import Qos
from nri_plugin.scheduler.protocol import SCHEDULER_NAME
from nri_plugin.simulation.manifest import make_pod
from tests.kube.cluster import pod_object
from tests.kube.scheduling import STOCK, until, why_unscheduled
from tests.placement.support import grid

TWO_BY_EIGHT = grid(sockets=2, cores=4)


def start(cluster, count, machine=TWO_BY_EIGHT, config=STRICT):
    names = cluster.add_nodes(count, machine, config)
    cluster.start_extender()
    cluster.start_scheduler()
    return names


def metrics(cluster):
    text = httpx2.get(f"http://127.0.0.1:{cluster.metrics_port}/metrics", trust_env=False).text
    return {
        " ".join(
            [each.name.removeprefix("nri_cpuset_scheduler_"), *sorted(each.labels.values())]
        ): each.value
        for family in text_string_to_metric_families(text)
        for each in family.samples
    }


def is_left_alone(cluster):
    """Whether kube-scheduler has stopped trying again, as it does for its own status writes."""
    before = metrics(cluster)["answers_total filter unschedulable"]
    time.sleep(1)
    return before == metrics(cluster)["answers_total filter unschedulable"]


def bursts_until(result, churn):
    """Count what becomes of pods until one has this result. When that is depends on timing."""
    counts = Counter()
    while not counts[result] and counts["arrived"] < 1000:
        counts += churn.run(0.95, 50)
    return counts


def turned_away(cluster, manifest, **spec):
    cluster.submit(manifest, **spec)
    return until(lambda: why_unscheduled(cluster.objects()[manifest.name]))


def test_a_pod_that_fits_nowhere_waits_through_a_restart_until_there_is_room(cluster):
    (silent,) = cluster.add_nodes(1, TWO_BY_EIGHT, {"publishTopology": False})
    (node,) = start(cluster, 1)
    assert [cluster.run(make_pod(name, 5)) for name in "ab"] == [node, node]
    assert CHOICE_ANNOTATION in cluster.objects()["a"]["metadata"]["annotations"]
    assert cluster.run(make_pod("web", 6, Qos.BURSTABLE)) == silent
    why = turned_away(cluster, make_pod("c", 4))
    assert "1 nri-cpuset: TopologyAffinityError: " in why
    assert "1 nri-cpuset: NotPublished: " in why
    events = "/api/v1/namespaces/default/events?fieldSelector=involvedObject.name=c"
    until(lambda: "TopologyAffinityError" in str(cluster.cluster.call("GET", events)))
    counted = metrics(cluster)
    assert (counted["waiting_pods"], counted["nodes active"], counted["ready"]) == (1, 1, 1)
    assert counted["answers_total bind bound"] == 3

    until(lambda: is_left_alone(cluster))
    cluster.extender.kill()
    # Only the node hears of this, so nothing but our touch can requeue the pod.
    cluster.pods["a"].resize(cpus=1)
    cluster.start_extender()
    assert cluster.started("c") == node

    cluster.extender.process.send_signal(signal.SIGTERM)
    assert cluster.extender.process.wait(30) in (0, -signal.SIGTERM)
    cluster.submit(make_pod("d", 1))
    until(lambda: "SchedulerError" in str(cluster.objects()["d"]["status"]))
    cluster.start_extender()
    assert cluster.started("d") == node


def test_only_victims_whose_going_makes_room_are_preempted(cluster):
    priority = {"metadata": {"name": "high"}, "value": 100}
    cluster.cluster.call("POST", "/apis/scheduling.k8s.io/v1/priorityclasses", priority)
    start(cluster, 1)
    for manifest in (make_pod("keeps-0", 4), make_pod("keeps-1", 4)):
        cluster.run(manifest, priorityClassName="high")
    cluster.run(make_pod("victim", 4))
    # By totals 7 would be free without the victim, but only 4 in one NUMA node.
    turned_away(cluster, make_pod("in-vain", 6), priorityClassName="high")
    assert metrics(cluster)["answers_total preempt vetoed"]
    assert "deletionTimestamp" not in cluster.objects()["victim"]["metadata"]
    cluster.remove("in-vain")

    cluster.submit(make_pod("urgent", 4), priorityClassName="high")
    cluster.started("urgent")
    assert set(cluster.objects()) == {"keeps-0", "keeps-1", "urgent"}


def test_under_best_effort_pods_are_packed_tightly_unless_they_prefer_to_be_apart(cluster):
    for name in start(cluster, 2, config={}):
        cluster.cluster.call(
            "PATCH", f"/api/v1/nodes/{name}", {"metadata": {"labels": {"n": name}}}
        )
    *_, full = [cluster.run(make_pod(name, 5)) for name in "abc"]
    # It would fit the fuller node too, across both NUMA nodes.
    assert cluster.run(make_pod("tight", 4)) != full
    term = {"labelSelector": {"matchLabels": {"app": "db"}}, "topologyKey": "n"}
    wish = {
        "preferredDuringSchedulingIgnoredDuringExecution": [
            {"weight": 100, "podAffinityTerm": term}
        ]
    }
    for name in "de":
        cluster.submit(make_pod(name, 1), labels={"app": "db"}, affinity={"podAntiAffinity": wish})
    assert cluster.started("d") != cluster.started("e")


@pytest.mark.parametrize(
    ("config", "how"),
    [
        pytest.param(STRICT, {}, id="one container"),
        pytest.param(EVERYTHING, {"make": scheduling.elaborate_pod}, id="whole cores and memory"),
    ],
)
def test_bursts_strand_no_pod_and_leave_none_waiting_that_would_fit(cluster, config, how):
    start(cluster, 2, FOUR_BY_TWENTY, config)
    counts = bursts_until("unscheduled", Churn(cluster, **how))
    assert (counts["stranded"], counts["stranded in the filling"]) == (0, 0)
    assert counts["running"] > counts["unscheduled"] > 0


def test_the_stock_scheduler_strands_pods_in_the_same_bursts(cluster):
    cluster.add_nodes(2, FOUR_BY_TWENTY, STRICT)
    cluster.start_scheduler(STOCK)
    assert bursts_until("stranded", Churn(cluster, STOCK))["stranded"]


def test_every_pod_of_a_full_queue_is_bound_at_its_first_try(cluster):
    fleet.add_paper_nodes(cluster, range(8))
    cluster.start_extender()
    fleet.seconds_for_each_pod(cluster, SCHEDULER_NAME, 60)
    assert metrics(cluster)["answers_total filter placed"] == 60


def test_bad_requests_are_refused_and_the_second_port_has_no_verbs(cluster):
    cluster.start_extender()
    pod = pod_object(make_pod("a"), "")
    for body, why in (
        ({"Pod": pod}, "nodeCacheCapable"),
        ({"Pod": {}, "NodeNames": []}, "`metadata`"),
        ([], "Expected `object`"),
    ):
        answer = cluster.web.post("/filter", json=body)
        assert (answer.status_code, why in answer.text) == (400, True)
    assert cluster.web.post("/filter", content=b" " * (17 << 20)).status_code == 413
    bind = {"PodName": "a", "PodNamespace": "default", "PodUID": "a", "Node": "n"}
    assert "was not offered" in cluster.web.post("/bind", json=bind).json()["Error"]
    other = f"http://127.0.0.1:{cluster.metrics_port}/bind"
    assert httpx2.post(other, json=bind, trust_env=False).status_code == 404
