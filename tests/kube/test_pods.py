import asyncio
import signal
from contextlib import suppress

import pytest

from nri_plugin.allocation.workload import Qos
from nri_plugin.kube.known_pod import CONDITION, CPUS_ANNOTATION
from nri_plugin.kube.pods import Pods
from nri_plugin.manifests.shape import shape_of
from nri_plugin.simulation.manifest import make_pod
from tests.kube.cluster import pod_path
from tests.kube.test_api import api_for, until

DB = make_pod("db", 2)
ABSENT, ANOTHER = (f"00000000-0000-0000-0000-00000000000{n}" for n in (1, 2))
HASH = "0123456789abcdef" * 2
FOREVER = 3600


def watching(cluster, scenario):
    async def run():
        api = api_for(cluster)
        pods = Pods(api)
        task = asyncio.create_task(pods.run())
        await until(lambda: pods.synced)
        async with asyncio.timeout(200):
            await scenario(pods, api.health)
        task.cancel()

    asyncio.run(run())


def at_once(coroutine):
    """Return the result of a coroutine that must not wait for anything."""
    try:
        coroutine.send(None)
    except StopIteration as done:
        return done.value
    with suppress(asyncio.CancelledError):
        coroutine.throw(asyncio.CancelledError)
    pytest.fail("it waited")


@pytest.mark.parametrize(
    "manifest",
    [
        make_pod("mesh", {"a": 2, "b": 0.5}, init={"i": 4}, sidecars={"s": 1}),
        make_pod("pages", 2, scalars={"hugepages-2Mi": 4 << 20, "example.com/gpu": 1}),
        make_pod("level", 2, sidecars={"proxy": None}, pod_cpus=3),
        make_pod("web", (0.1, 2), Qos.BURSTABLE),
        make_pod("batch", None),
    ],
    ids=lambda manifest: manifest.name,
)
def test_a_pod_from_the_server_has_the_shape_of_its_manifest(cluster, manifest):
    async def scenario(pods, _):
        assert at_once(pods.shape(uid, FOREVER)) == shape_of(manifest)
        assert pods.known[uid].qos is manifest.qos

    uid = cluster.create_pod(manifest)
    watching(cluster, scenario)


def test_a_resize_is_granted_once_kubelet_has_seen_it_and_does_not_hold_it_back(cluster):
    pending = {"type": "PodResizePending", "status": "True", "reason": "Deferred"}

    async def scenario(pods, _):
        async def granted_with(**status):
            mark = {"metadata": {"annotations": {CPUS_ANNOTATION: str(status)}}}
            cluster.call("PATCH", f"{pod_path(DB)}/status", mark | {"status": status})
            await until(lambda: pods.known[uid].cpus_annotation == str(status))
            return pods.known[uid].shape.granted

        size = {"requests": {"cpu": "4"}, "limits": {"cpu": "4"}}
        resized = {"spec": {"containers": [{"name": "app", "resources": size}]}}
        cluster.call("PATCH", f"{pod_path(DB)}/resize", resized)
        assert not await granted_with(observedGeneration=1)
        assert not await granted_with(observedGeneration=2, conditions=[pending])
        assert await granted_with(conditions=None)

    uid = cluster.create_pod(DB)
    watching(cluster, scenario)


@pytest.mark.parametrize("resource", ["cpu", "memory"])
def test_a_resize_of_either_resource_can_restart_a_container(cluster, resource):
    def with_policy(body):
        policy = {"resourceName": resource, "restartPolicy": "RestartContainer"}
        body["spec"]["containers"][0]["resizePolicy"] = [policy]

    async def scenario(pods, _):
        assert [each.restarts_to_resize for each in pods.known[uid].shape.containers] == [1, 0]

    uid = cluster.create_pod(make_pod("jvm", {"app": 1, "other": 1}), with_policy)
    watching(cluster, scenario)


def test_subscribers_hear_of_what_is_kept_and_of_nothing_else(cluster):
    async def scenario(pods, _):
        heard = []
        pods.subscribe(lambda uid: heard.append(pods.known.get(uid)))
        cluster.create_pod(DB)
        cluster.call("PATCH", pod_path(DB), {"metadata": {"labels": {"a": "b"}}})
        condition = {"type": CONDITION, "status": "True", "message": "app: 1-2"}
        ours = {"metadata": {"annotations": {CPUS_ANNOTATION: "1-2"}}}
        cluster.call(
            "PATCH", f"{pod_path(DB)}/status", ours | {"status": {"conditions": [condition]}}
        )
        cluster.call("DELETE", pod_path(DB))
        cluster.call("PATCH", f"{pod_path(DB)}/status", {"status": {"phase": "Failed"}})
        cluster.delete_pod(DB)
        await until(lambda: None in heard)
        new, reported, deleting, finished, _ = heard
        assert (new.namespace, new.name, new.condition) == ("default", "db", None)
        assert (reported.condition.message, reported.cpus_annotation) == ("app: 1-2", "1-2")
        states = [(each.deleting, each.finished) for each in (reported, deleting, finished)]
        assert states == [(False, False), (True, False), (True, True)]

    watching(cluster, scenario)


def test_a_mirror_is_known_by_its_hash_and_cannot_pass_for_another_pod(cluster):
    def mirror(name, of):
        notes = {"kubernetes.io/config.hash": of, "kubernetes.io/config.mirror": of}
        return cluster.create_pod(make_pod(name, 4, annotations=notes))

    async def scenario(pods, _):
        uid, static = cluster.create_pod(DB), mirror("static", HASH)
        second, pretender = mirror("second", HASH), mirror("pretender", uid)
        await until(lambda: pretender in pods.known)
        assert (pods.known[uid].name, pods.known[HASH].api_uid) == ("db", static)
        assert at_once(pods.shape(HASH, FOREVER)) is None
        cluster.delete_pod(make_pod("static"))
        await until(lambda: pods.known[HASH].api_uid == second)

    watching(cluster, scenario)


def test_a_pod_that_cannot_be_read_is_unknown_and_not_waited_for(cluster):
    async def scenario(pods, _):
        assert list(pods.known) == [uid]
        assert [at_once(pods.shape(each, FOREVER)) for each in (huge, wordy)] == [None, None]

    huge = cluster.create_pod(make_pod("huge", {f"c{n}": 1 for n in range(201)}))
    devices = {f"example.com/device-{n}": 1 for n in range(90)}
    wordy = cluster.create_pod(make_pod("wordy", dict.fromkeys("abcdefghij", 1), scalars=devices))
    uid = cluster.create_pod(DB)
    watching(cluster, scenario)


def test_a_wait_ends_when_the_spec_comes_and_one_in_vain_is_not_repeated(cluster, monkeypatch):
    async def scenario(pods, health):
        assert await pods.shape(ABSENT, 0.05) is None
        assert at_once(pods.shape(ANOTHER, FOREVER)) is None
        first = cluster.create_pod(make_pod("first"))
        await until(lambda: first in pods.known)
        assert at_once(pods.shape(ABSENT, FOREVER)) is None
        uid = cluster.create_pod(DB)  # The loop has not run since, so the event is unread.
        assert await pods.shape(uid, FOREVER) == shape_of(DB)
        await until(lambda: (health.late_pods, health.recently_late_pods) == (2, 0))

    monkeypatch.setattr("nri_plugin.kube.pods._RECENT_S", 0.1)
    watching(cluster, scenario)


def test_a_restart_of_the_server_is_caught_up_with(cluster):
    async def scenario(pods, health):
        cluster.stop_server()
        await until(lambda: "watching pods" in health.troubles)
        assert at_once(pods.shape(kept, FOREVER)) == shape_of(DB)
        assert at_once(pods.shape(ABSENT, FOREVER)) is None
        heard = set()
        pods.subscribe(heard.add)
        cluster.start()
        cluster.delete_pod(make_pod("old"))
        new = cluster.create_pod(make_pod("new"))
        await until(lambda: set(pods.known) == {kept, new} and not health.troubles)
        assert heard == {old, new}

    kept, old = cluster.create_pod(DB), cluster.create_pod(make_pod("old"))
    watching(cluster, scenario)


def test_a_silent_server_is_found_out(cluster, monkeypatch):
    async def scenario(pods, health):
        cluster.signal_server(signal.SIGSTOP)
        try:
            await until(lambda: "in time" in health.troubles.get("watching pods", ""))
        finally:
            cluster.signal_server(signal.SIGCONT)
        uid = cluster.create_pod(DB)
        await until(lambda: uid in pods.known and not health.troubles)

    monkeypatch.setattr("nri_plugin.kube.api.WATCH_S", 1)
    monkeypatch.setattr("nri_plugin.kube.connection.TIMEOUT_S", 2)
    watching(cluster, scenario)
