import asyncio
import json

import pytest

from nri_plugin.config.schema import Config
from nri_plugin.kube.api import Api, ApiFailure
from nri_plugin.kube.known_pod import read_sighting
from nri_plugin.kube.notes import Note, Series
from nri_plugin.kube.verdict import Verdict
from nri_plugin.kube.writer import Writer, shown_on
from nri_plugin.simulation.manifest import make_pod

DB = make_pod("db", 2)
PINNED = Verdict(True, "Pinned", 'app: "{{x}}" é', '{"app":"2-3"}')


def known(cluster, manifest=DB):
    return read_sighting(json.dumps(cluster.get_pod(manifest)).encode()).pod


def write(cluster, request):
    async def main():
        api = Api(Config(kubeconfig=cluster.node_kubeconfig(), node_name=cluster.node_name))
        try:
            return await request(Writer(api))
        finally:
            await api.close()

    return asyncio.run(main())


def test_a_verdict_reads_back_as_written_and_never_lands_on_a_namesake(cluster):
    cluster.create_pod(DB)
    first = known(cluster)
    assert write(cluster, lambda writer: writer.show(first, PINNED, None))
    assert shown_on(known(cluster)) == PINNED

    cluster.delete_pod(DB)
    assert not write(cluster, lambda writer: writer.show(first, PINNED, None))
    cluster.create_pod(DB)
    assert not write(cluster, lambda writer: writer.show(first, PINNED, None))
    assert shown_on(known(cluster)) is None


def test_repeats_count_on_one_event_which_returns_after_it_has_expired(cluster):
    manifest = make_pod(f"{'a' * 199}.{'b' * 53}", 2)
    cluster.create_pod(manifest)
    pod, series = known(cluster, manifest), Series(Note("CPUsRefused", True, "no room"), 0, 0)
    path = f"/api/v1/namespaces/{manifest.namespace}/events"

    def record(count):
        series.count = count
        write(cluster, lambda writer: writer.record(pod.api_uid, pod, series))
        series.written = count
        return [each["count"] for each in cluster.call("GET", path)["items"]]

    assert (record(1), record(7)) == ([1], [7])
    cluster.call("DELETE", path)
    with pytest.raises(ApiFailure):
        record(8)
    assert record(9) == [9]
    series.written = 0  # As if the answer had been lost.
    assert record(9) == [9]
