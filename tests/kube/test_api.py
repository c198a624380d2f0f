import asyncio
from itertools import islice
from pathlib import Path

import msgspec
import pytest
from lightkube.resources.core_v1 import Node

from nri_plugin.config.schema import config_from
from nri_plugin.kube.api import Api, ApiFailure, Resource, back_off
from nri_plugin.simulation.pod import make_pod

NAMES = Resource("/api/v1/pods", lambda raw: msgspec.json.decode(raw)["metadata"]["name"])


def api_for(cluster, **settings):
    return Api(config_from(cluster.settings() | settings, Path("/config.yaml")))


async def until(condition):
    async with asyncio.timeout(90):
        while not condition():
            await asyncio.sleep(0.02)


class Mirror:
    """What a watch has told us."""

    def __init__(self, api, resource=NAMES):
        self.objects, self.lists = {}, 0
        selector = f"spec.nodeName={api.node_name}"
        self.task = asyncio.create_task(api.watch(resource, selector, self._listed, self._changed))

    def _listed(self, objects):
        self.objects, self.lists = objects, self.lists + 1

    def _changed(self, uid, name):
        self.objects[uid] = name

    async def shows(self, *names):
        await until(lambda: set(filter(None, self.objects.values())) == set(names))


def test_pauses_double_up_to_a_limit_and_vary():
    pauses = list(islice(back_off(1, 8), 6))
    assert all(top / 2 <= p <= top for p, top in zip(pauses, (1, 2, 4, 8, 8, 8), strict=True))
    assert len(set(pauses)) == 6


def test_a_refusal_is_a_trouble_until_the_same_work_succeeds(cluster):
    async def run():
        api = api_for(cluster)
        with pytest.raises(ApiFailure, match="forbidden") as failure:
            async with api.client() as client:
                await client.get(Node, "another")
        assert (failure.value.status, list(api.health.troubles)) == (403, ["writing"])
        async with api.client() as client:
            await client.patch(Node, api.node_name, {"metadata": {"labels": {"a": "b"}}})
        assert (api.health.troubles, api.health.failures) == ({}, 1)

    asyncio.run(run())
    assert [verb for verb, _ in cluster.writes()] == ["patch"]


def test_a_watch_lists_in_pages_and_follows_changes(cluster, monkeypatch):
    async def run():
        mirror = Mirror(api_for(cluster))
        await mirror.shows("a", "b", "c")
        cluster.create_pod(make_pod("d", annotations={"note": "line\x85end\u2028"}))
        cluster.delete_pod(make_pod("a"))
        await mirror.shows("b", "c", "d")
        assert mirror.lists == 1

    monkeypatch.setattr("nri_plugin.kube.api.PAGE", 2)
    for name in "abc":
        cluster.create_pod(make_pod(name))
    asyncio.run(run())
