"""A real etcd and API server on loopback. `python -m tests.kube.cluster` installs them.

There is no kubelet, scheduler or controller. The `cluster` fixture gives each test a Node of its
own, `cluster.node_name`, on the session's one server.
"""

import itertools
import json
import secrets
import socket
import ssl
import subprocess
import tempfile
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import httpx2
import pytest
import yaml
from lightkube import Client, KubeConfig

from nri_plugin.allocation.shape import Role
from nri_plugin.kube.topology_object import TOPOLOGIES
from nri_plugin.simulation.pod import Pod
from nri_plugin.simulation.waiting import wait_until

VERSION = "1.34.3"
PREFIX = Path.home() / f".cache/nri-cpuset-kubernetes-{VERSION}"
DEPLOY = Path(__file__).parents[2] / "deploy"
HOW_TO_INSTALL = "needs etcd and kube-apiserver: .venv/bin/python -m tests.kube.cluster"


def installed():
    return all((PREFIX / "bin" / name).exists() for name in ("etcd", "kube-apiserver"))


def install():
    if not installed():
        packages = ["etcd", f"kubernetes-server={VERSION}"]
        command = ["micromamba", "create", "-qy", "-p", PREFIX, "-c", "conda-forge", *packages]
        subprocess.run(command, check=True)


class Cluster:
    """The servers, with the Node authorizer, RBAC and NodeRestriction on."""

    def __init__(self, directory):
        self.directory = directory
        self.node_name = ""
        self._numbers = itertools.count()
        self._etcd = self._server = None
        self.port, self._etcd_port, self._peer_port = free_ports(3)
        self.url = f"https://127.0.0.1:{self.port}"
        self.ca = self._openssl("ca", "/CN=test-ca", "-addext=keyUsage=keyCertSign")
        self._serving = self.certificate("/CN=server", "subjectAltName=IP:127.0.0.1")
        token = secrets.token_hex(16)
        (directory / "tokens.csv").write_text(f"{token},admin,admin,system:masters\n")
        self.admin_kubeconfig = self.kubeconfig({"token": token})
        self.admin = Client(KubeConfig.from_file(self.admin_kubeconfig), trust_env=False)
        self.http = httpx2.Client(
            base_url=self.url,
            verify=ssl.create_default_context(cafile=self.ca),
            headers={"Authorization": f"Bearer {token}"},
            timeout=60,
            trust_env=False,
        )

    def start(self):
        """Start what does not run, and wait until it serves."""
        etcd, peer = (f"http://127.0.0.1:{port}" for port in (self._etcd_port, self._peer_port))
        self._etcd = self._etcd or self._spawn(
            f"etcd --data-dir=etcd --unsafe-no-fsync --log-level=warn --listen-client-urls={etcd} "
            f"--advertise-client-urls={etcd} --listen-peer-urls={peer} "
            f"--initial-advertise-peer-urls={peer} --initial-cluster=default={peer}"
        )
        (self.directory / "audit.yaml").write_text(_AUDIT_POLICY)
        self._server = self._server or self._spawn(
            f"kube-apiserver --etcd-servers={etcd} --bind-address=127.0.0.1 "
            f"--advertise-address=127.0.0.1 --secure-port={self.port} --client-ca-file={self.ca} "
            f"--tls-cert-file={self._serving} --tls-private-key-file={self._serving} "
            "--token-auth-file=tokens.csv --authorization-mode=Node,RBAC --anonymous-auth=false "
            "--enable-admission-plugins=NodeRestriction --endpoint-reconciler-type=none "
            "--disable-admission-plugins=ServiceAccount,TaintNodesByCondition "
            f"--service-account-issuer=test --service-account-key-file={self._serving} "
            f"--service-account-signing-key-file={self._serving} "
            "--service-cluster-ip-range=10.96.0.0/24 --enable-priority-and-fairness=false "
            "--feature-gates=PodLevelResources=true "
            "--audit-policy-file=audit.yaml --audit-log-path=audit.log"
        )
        wait_until(self._is_ready, 180)

    def stop_server(self):
        """Kill the API server. `start` brings it back, with its objects."""
        if self._server:
            self._server.kill()
            self._server.wait()
            self._server = None

    def signal_server(self, number):
        self._server.send_signal(number)

    def close(self):
        self.stop_server()
        if self._etcd:
            self._etcd.kill()
            self._etcd.wait()
        self.http.close()
        self.admin.close()

    def call(self, method, path, body=None):
        """Ask as the administrator, and return the JSON. A PATCH is a strategic merge."""
        kind = "strategic-merge-patch+json" if method == "PATCH" else "json"
        headers = {"Content-Type": f"application/{kind}"}
        response = self.http.request(method, path, json=body, headers=headers)
        assert response.is_success, response.text
        return response.json()

    def add_node(self):
        """Create a Node, and make it the one that the other methods mean."""
        self.node_name = f"node-{next(self._numbers)}"
        self.call("POST", "/api/v1/nodes", {"metadata": {"name": self.node_name}})

    def certificate(self, subject, *extensions):
        """Return a file with a new key, and its certificate from the cluster's authority."""
        added = [f"-addext={each}" for each in ("basicConstraints=CA:FALSE", *extensions)]
        name = f"certificate-{next(self._numbers)}"
        return self._openssl(name, subject, "-CA", self.ca, "-CAkey", self.ca, *added)

    def node_certificate(self):
        return self.certificate(f"/O=system:nodes/CN=system:node:{self.node_name}")

    def kubeconfig(self, user):
        path = self.directory / f"kubeconfig-{next(self._numbers)}"
        cluster = {"server": self.url, "certificate-authority": str(self.ca)}
        content = {
            "current-context": "test",
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "clusters": [{"name": "test", "cluster": cluster}],
            "users": [{"name": "test", "user": user}],
        }
        path.write_text(json.dumps(content))
        return path

    def node_kubeconfig(self, certificate=None):
        """Return a kubeconfig like kubelet's."""
        pem = str(certificate or self.node_certificate())
        return self.kubeconfig({"client-certificate": pem, "client-key": pem})

    def service_account_token(self, rules):
        """Create a service account with a ClusterRole of these rules, and return its token."""
        name, rbac = f"account-{next(self._numbers)}", "/apis/rbac.authorization.k8s.io/v1"
        named, accounts = {"metadata": {"name": name}}, "/api/v1/namespaces/default/serviceaccounts"
        binding = {
            "roleRef": {"kind": "ClusterRole", "name": name},
            "subjects": [{"kind": "ServiceAccount", "namespace": "default", "name": name}],
        }
        self.call("POST", accounts, named)
        self.call("POST", f"{rbac}/clusterroles", named | {"rules": rules})
        self.call("POST", f"{rbac}/clusterrolebindings", named | binding)
        return self.call("POST", f"{accounts}/{name}/token", {"spec": {}})["status"]["token"]

    def service_account_kubeconfig(self, rules):
        return self.kubeconfig({"token": self.service_account_token(rules)})

    def allow_topology(self):
        """Install NodeResourceTopology, and let nodes write theirs, as for a package install."""
        for name in ("helm/nri-cpuset/files/topology-crd.yaml", "topology-rights.yaml"):
            for body in yaml.safe_load_all((DEPLOY / name).read_text()):
                plural = f"{body['kind'].lower()}s".replace("policys", "policies")
                path = f"/apis/{body['apiVersion']}/{plural}"
                if not self.http.get(f"{path}/{body['metadata']['name']}").is_success:
                    self.call("POST", path, body)
        wait_until(lambda: self.http.get(TOPOLOGIES).is_success, 60)

    def settings(self):
        """Return the config keys with which a daemon logs in as the node."""
        return {"kubeconfig": str(self.node_kubeconfig()), "nodeName": self.node_name}

    def create_pod(self, manifest, change=lambda body: None):
        """Create a manifest's Pod on the node, after `change` has edited it. Return its uid."""
        body = pod_object(manifest, self.node_name)
        change(body)
        self.http.post("/api/v1/namespaces", json={"metadata": {"name": manifest.namespace}})
        pods = f"/api/v1/namespaces/{manifest.namespace}/pods"
        return self.call("POST", pods, body)["metadata"]["uid"]

    def add_pod(self, node, manifest, **options):
        """Create a Pod, and return the stand-in pod of the same uid. `start` starts it."""
        uid = self.create_pod(manifest)
        return Pod(node.runtime, manifest, cfs=node.host.cfs, uid=uid, **options)

    def get_pod(self, manifest):
        return self.call("GET", pod_path(manifest))

    def delete_pod(self, manifest):
        self.call("DELETE", f"{pod_path(manifest)}?gracePeriodSeconds=0")

    def writes(self):
        """Return the verb and the path of each write that the node's credentials have tried."""
        entries = map(json.loads, (self.directory / "audit.log").read_text().splitlines())
        user = f"system:node:{self.node_name}"
        return [(e["verb"], e["requestURI"]) for e in entries if e["user"]["username"] == user]

    def _is_ready(self):
        log = self.directory / "kube-apiserver.log"
        assert self._server.poll() is None, log.read_text()[-2000:]
        with suppress(httpx2.TransportError):
            paths = ("/readyz", "/api/v1/namespaces/default")
            return all(self.http.get(path).is_success for path in paths)
        return False

    def _spawn(self, command):
        name, *arguments = command.split()
        with (self.directory / f"{name}.log").open("a") as log:
            program = PREFIX / "bin" / name
            return subprocess.Popen(
                [program, *arguments], cwd=self.directory, stdout=log, stderr=log
            )

    def _openssl(self, name, subject, *more):
        key, pem = (self.directory / f"{name}.{suffix}" for suffix in ("key", "pem"))
        command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -noenc".split()
        command += ["-subj", subject, "-keyout", key, "-out", pem, *more]
        subprocess.run(command, check=True, capture_output=True)
        pem.write_text(pem.read_text() + key.read_text())
        return pem


_AUDIT_POLICY = """
apiVersion: audit.k8s.io/v1
kind: Policy
omitStages: [RequestReceived]
rules: [{level: Metadata, userGroups: ["system:nodes"], verbs: [create, update, patch, delete]}]
"""


def pod_path(manifest):
    return f"/api/v1/namespaces/{manifest.namespace}/pods/{manifest.name}"


def pod_object(manifest, node_name):
    def quantities(resources):
        amounts = resources.amounts().items()
        return {name: f"{n}m" if name == "cpu" else str(n) for name, n in amounts if n}

    def resources(of):
        return {"requests": quantities(of.requests), "limits": quantities(of.limits)}

    spec = {"nodeName": node_name, "initContainers": [], "containers": []}
    for each in manifest.containers:
        container = {"name": each.name, "image": "example", "resources": resources(each)}
        if each.role is Role.SIDECAR:
            container["restartPolicy"] = "Always"
        if each.restarts_to_resize:
            policy = {"resourceName": "cpu", "restartPolicy": "RestartContainer"}
            container["resizePolicy"] = [policy]
        spec["containers" if each.role is Role.APP else "initContainers"].append(container)
    if manifest.requests or manifest.limits:
        spec["resources"] = resources(manifest)
    metadata = {"name": manifest.name, "annotations": dict(manifest.annotations)}
    return {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}


def free_ports(count):
    with ExitStack() as stack:
        sockets = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
        ]
        return [each.getsockname()[1] for each in sockets]


@contextmanager
def running_cluster():
    with tempfile.TemporaryDirectory(prefix="nri-cluster-") as directory:
        made = Cluster(Path(directory))
        try:
            made.start()
            yield made
        finally:
            made.close()


@pytest.fixture(scope="session")
def cluster_session():
    if not installed():
        pytest.skip(HOW_TO_INSTALL)
    with running_cluster() as made:
        yield made


@pytest.fixture
def cluster(cluster_session):
    cluster_session.add_node()
    yield cluster_session
    cluster_session.start()
    for namespace in cluster_session.call("GET", "/api/v1/namespaces")["items"]:
        path = f"/api/v1/namespaces/{namespace['metadata']['name']}"
        cluster_session.call("DELETE", f"{path}/pods?gracePeriodSeconds=0")
        cluster_session.call("DELETE", f"{path}/events")


if __name__ == "__main__":
    install()
