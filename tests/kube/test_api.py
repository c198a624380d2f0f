import asyncio
import re
import ssl
import subprocess
from itertools import islice
from pathlib import Path

import msgspec
import pytest
import yaml
from lightkube.resources.core_v1 import Node

from nri_plugin.config.schema import config_from
from nri_plugin.kube.api import Api, ApiFailure, Resource, back_off, list_objects
from nri_plugin.simulation.manifest import make_pod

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


def test_an_expired_version_leads_to_a_new_list_and_is_no_failure(cluster, monkeypatch):
    async def stale_at_first(*arguments):
        monkeypatch.undo()
        return "1", (await list_objects(*arguments))[1]

    async def run():
        mirror = Mirror(api := api_for(cluster))
        await until(lambda: mirror.lists == 2)
        cluster.create_pod(make_pod("a"))
        await mirror.shows("a")
        assert api.health.failures == 0

    cluster.stop_server()  # It then remembers no version from before.
    cluster.start()
    monkeypatch.setattr("nri_plugin.kube.api.list_objects", stale_at_first)
    asyncio.run(run())


def test_an_optional_resource_that_the_server_lacks_is_empty(cluster):
    async def run():
        api = api_for(cluster, kubeconfig=str(cluster.admin_kubeconfig))
        mirror = Mirror(api, Resource("/apis/example.com/v1/things", bytes, optional=True))
        await until(lambda: mirror.lists)
        assert (mirror.objects, api.health.troubles) == ({}, {})

    asyncio.run(run())


def test_kubelets_certificate_is_waited_for_and_followed_below_host_root(cluster, tmp_path):
    def rotate(name, certificate):
        (tmp_path / name).write_text(certificate.read_text())
        (tmp_path / "current.pem").unlink(missing_ok=True)
        (tmp_path / "current.pem").symlink_to(f"/{name}")

    async def run():
        api = api_for(cluster, hostRoot=str(tmp_path), kubeconfig="/kubelet.conf")
        mirror = Mirror(api)

        def troubled_by(text):
            return until(lambda: text in str(api.health.troubles))

        await troubled_by("kubelet.conf")
        text = cluster.node_kubeconfig("/current.pem").read_text()
        (tmp_path / "kubelet.conf").write_text(text.replace(str(cluster.ca), "ca.pem"))
        (tmp_path / "ca.pem").write_text(cluster.ca.read_text())
        await troubled_by("current.pem")
        subject = f"/O=system:nodes/CN=system:node:{cluster.node_name}"
        rotate("unfit.pem", cluster.certificate(subject, "extendedKeyUsage=serverAuth"))
        await troubled_by("401")
        rotate("new.pem", cluster.node_certificate())
        await mirror.shows("a")
        await until(lambda: not api.health.troubles)

    cluster.create_pod(make_pod("a"))
    asyncio.run(run())


def test_a_pods_service_account_works_with_the_manuals_role(cluster, tmp_path, monkeypatch):
    async def run():
        api = Api(config_from({"kubeconfig": "serviceAccount"}, Path("/config.yaml")))
        await api.ready()
        mirror = Mirror(api)
        await until(lambda: "401" in str(api.health.troubles))
        (tmp_path / "token").write_text(cluster.service_account_token(role["rules"]))
        await mirror.shows("a")

    manual = (Path(__file__).parents[2] / "docs/kubernetes-api.md").read_text()
    role = yaml.safe_load(re.search(r"apiVersion: rbac[^`]*", manual)[0])
    (tmp_path / "token").write_text("expired")
    (tmp_path / "ca.crt").write_text(cluster.ca.read_text())
    monkeypatch.setattr("nri_plugin.config.kubeconfig.SERVICE_ACCOUNT_DIR", tmp_path)
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "127.0.0.1")
    monkeypatch.setenv("KUBERNETES_SERVICE_PORT", str(cluster.port))
    monkeypatch.setenv("NODE_NAME", cluster.node_name)
    cluster.create_pod(make_pod("a"))
    asyncio.run(run())


def test_the_server_is_verified_as_kubelet_verifies_it(cluster, monkeypatch):
    """Python 3.13's strict default would refuse this authority, which has no key usage."""

    def strict(real=ssl.create_default_context, **options):
        context = real(**options)
        context.verify_flags |= ssl.VERIFY_X509_STRICT
        return context

    async def run():
        api = api_for(cluster, kubeconfig=str(kubeconfig))
        mirror = Mirror(api)
        await until(lambda: "CERTIFICATE_VERIFY_FAILED" in str(api.health.troubles))
        command = ["openssl", "req", "-x509", "-key", cluster.ca, "-subj", "/CN=test-ca"]
        subprocess.run([*command, "-out", authority], check=True)
        await until(lambda: mirror.lists)

    monkeypatch.setattr("ssl.create_default_context", strict)
    authority, kubeconfig = cluster.certificate("/CN=unrelated"), cluster.node_kubeconfig()
    kubeconfig.write_text(kubeconfig.read_text().replace(str(cluster.ca), str(authority)))
    asyncio.run(run())


def test_a_missing_definition_is_told_from_a_missing_object(cluster):
    async def failure(path):
        api = api_for(cluster, kubeconfig=str(cluster.admin_kubeconfig))
        with pytest.raises(ApiFailure) as caught:
            await api.request("asking", "GET", path)
        await api.close()
        return str(caught.value)

    assert "is its definition installed?" in asyncio.run(failure("/apis/example.com/v1/things"))
    assert 'nodes "none" not found' in asyncio.run(failure("/api/v1/nodes/none"))
