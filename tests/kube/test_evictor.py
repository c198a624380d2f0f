"""The real daemon evicts through a real API server, with a node's credentials."""

from datetime import datetime

import pytest

from nri_plugin.kube.evictor import LONGEST_GAP_S, SHORTEST_GAP_S, BackOff
from nri_plugin.simulation.manifest import make_pod
from nri_plugin.simulation.pod import Pod
from tests.daemon.support import metric, wait_until
from tests.kube.cluster import pod_path


@pytest.fixture
def node(cluster, make_node):
    options = {"evictRefusedAfter": "2s", "cpuManagerPolicyOptions": {"full-pcpus-only": True}}
    made = make_node(config=cluster.settings() | options)
    path = f"/api/v1/nodes/{cluster.node_name}"
    wait_until(lambda: cluster.call("GET", path)["metadata"].get("labels"))
    return made


def refused(cluster, node, manifest, kind="ReplicaSet", owner="", status=None, **reference):
    def own(body):
        group = "batch/v1" if kind == "Job" else "apps/v1"
        owned = {"apiVersion": group, "kind": kind, "name": "owner", "uid": owner or manifest.name}
        body["metadata"]["ownerReferences"] = [owned | {"controller": True} | reference]

    uid = cluster.create_pod(manifest, own if kind else lambda body: None)
    if status:
        cluster.call("PATCH", f"{pod_path(manifest)}/status", {"status": status})
    pod = Pod(node.runtime, manifest, uid=uid)
    pod.start()
    assert pod.refusals
    return pod


def evicted(cluster):
    pods = cluster.call("GET", f"/api/v1/pods?fieldSelector=spec.nodeName={cluster.node_name}")
    metadata = (each["metadata"] for each in pods["items"])
    return {each["name"] for each in metadata if "deletionTimestamp" in each}


def ran(key, **state):
    return {key: [{"name": "app", "image": "", "imageID": "", "ready": False, **state}]}


def test_only_a_pod_that_lacks_room_never_ran_and_will_be_replaced_is_evicted(cluster, node):
    def big(name, *arguments, **options):
        return refused(cluster, node, make_pod(name, 20), *arguments, **options)

    big("bare", kind=None)
    big("daemon", "DaemonSet")
    big("adopted", controller=False)
    big("custom", "StatefulSet", apiVersion="apps.example.com/v1")
    big("running", status={"phase": "Running"})
    big("rebooted", status=ran("containerStatuses", lastState={"terminated": {"exitCode": 1}}))
    refused(cluster, node, make_pod("odd", 3))
    refused(cluster, node, make_pod("typo", 2, annotations={"nri-cpuset/exclusiv": "true"}))
    blocker = node.run(make_pod("blocker", 12))
    refused(cluster, node, make_pod("fits-by-now", 4))
    blocker.delete()

    first = big("replica")
    big("stateful", "StatefulSet")
    big("job", "Job")
    wait_until(lambda: metric(node, "evicted_pods_total") >= 3)
    assert evicted(cluster) == {"replica", "stateful", "job"}

    conditions = cluster.get_pod(first.manifest)["status"]["conditions"]
    assert ("DisruptionTarget", "EvictedForCPUs") in [(c["type"], c["reason"]) for c in conditions]
    events = cluster.call("GET", "/api/v1/events?fieldSelector=reason=EvictedForCPUs")["items"]
    assert first.uid in [each["involvedObject"]["uid"] for each in events]
    assert "requested CPUs = 20" in events[0]["message"]


def test_an_owners_next_pod_waits_and_a_namesake_is_spared(cluster, node):
    gone = refused(cluster, node, make_pod("namesake", 20))
    cluster.delete_pod(gone.manifest)
    cluster.create_pod(make_pod("namesake", 2))
    for name, owner in (("first", "a"), ("second", "a"), ("other", "b")):
        refused(cluster, node, make_pod(name, 20), owner=owner)
    wait_until(lambda: evicted(cluster) == {"first", "second", "other"})
    deleted = [path.rpartition("/")[2] for verb, path in cluster.writes() if verb == "delete"]
    assert sorted(deleted) == ["first", "other", "second"]
    stamps = (cluster.get_pod(make_pod(name, 20))["metadata"] for name in ("first", "second"))
    first, second = (datetime.fromisoformat(each["deletionTimestamp"]) for each in stamps)
    assert abs(second - first).total_seconds() >= SHORTEST_GAP_S


def test_the_gap_doubles_up_to_an_hour_and_is_forgotten_in_peace():
    back_off, now, gaps = BackOff(), 0, []
    for _ in range(5):
        back_off.note("a", now, after=600)
        gaps.append(back_off.wait("a", now))
        now += gaps[-1]
    assert (gaps, back_off.wait("b", now)) == ([600, 1200, 2400, 3600, 3600], 0)
    now += LONGEST_GAP_S
    back_off.note("a", now, after=1)
    assert back_off.wait("a", now) == SHORTEST_GAP_S
