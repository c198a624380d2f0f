"""A cluster that schedules: the real kube-scheduler, our extender, and daemons on stand-in nodes.

`StandInCluster.sync` plays every node's kubelet for one round.
"""

import json
import random
import re
import subprocess
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import httpx2
import yaml

from nri_plugin.kube.topology_object import TOPOLOGIES
from nri_plugin.scheduler.protocol import SCHEDULER_NAME
from nri_plugin.simulation.node import COMMAND, simulated_node
from nri_plugin.simulation.pod import Pod
from tests.daemon.support import copy_credentials
from tests.kube.cluster import PREFIX, free_ports, pod_object, pod_path

STOCK = "default-scheduler"
PODS = "/api/v1/namespaces/default/pods"


def documented_rules():
    """Return the rules that the manual gives the extender."""
    page = (Path(__file__).parents[2] / "docs/scheduler.md").read_text()
    blocks = map(yaml.safe_load, re.findall(r"```yaml\n(.*?)```", page, re.DOTALL))
    return next(each["rules"] for each in blocks if "rules" in each)


def until(condition, timeout=90):
    """Wait for what takes a request to find out, and return it."""
    deadline = (asked := time.monotonic()) + timeout
    while not (result := condition()):
        if (now := time.monotonic()) > deadline:
            raise TimeoutError(f"still waiting after {timeout} s")
        # On a busy machine, asking often only slows what is waited for.
        time.sleep(min(max(0.05, 2 * (now - asked)), 0.5))
        asked = time.monotonic()
    return result


class Program:
    def __init__(self, command, log_path):
        self.command, self._log_path = command, log_path
        self.process = None

    @property
    def log(self):
        return self._log_path.read_text() if self._log_path.exists() else ""

    def start(self):
        with self._log_path.open("a") as log:
            self.process = subprocess.Popen(self.command, stdout=log, stderr=log)

    def kill(self):
        if self.process:
            self.process.kill()
            self.process.wait()


class StandInCluster:
    def __init__(self, cluster, stack, seed=0):
        self.cluster, self.random, self._stack = cluster, random.Random(seed), stack
        self._order = random.Random(seed)  # Apart, since how often it is used depends on timing.
        self.nodes, self.manifests, self.pods, self.homes = {}, {}, {}, {}
        """By name: stand-in nodes, submitted manifests, the pods that kubelets have, and where."""
        self.millicpus = {}
        """What each pod requests, since adding that up for thousands is slow."""
        self.port, self.metrics_port = free_ports(2)
        self.web = stack.enter_context(
            httpx2.Client(base_url=f"http://127.0.0.1:{self.port}", trust_env=False, timeout=60)
        )
        self._arguments = [*COMMAND, "scheduler", "--listen", f"127.0.0.1:{self.port}"]
        account = cluster.service_account_kubeconfig(documented_rules())
        more = ["--kubeconfig", account, "--metrics", f"127.0.0.1:{self.metrics_port}"]
        self.extender = self._program("extender", [*self._arguments, *more])

    def start_extender(self):
        def is_ready():
            assert self.extender.process.poll() is None, self.extender.log
            with suppress(httpx2.TransportError):
                return self.web.get("/readyz").is_success

        self.extender.start()
        until(is_ready, 180)

    def start_scheduler(self, name=SCHEDULER_NAME, *, wait=True, login=None):
        """Start kube-scheduler with the config that we print, or for STOCK without our extender.

        Without a `login` of its own, it is the administrator.
        """
        printing = ["--kubeconfig", login or self.cluster.admin_kubeconfig, "--print-config"]
        config = yaml.safe_load(subprocess.check_output([*self._arguments, *printing]))
        # At its default of 50 requests a second, a benchmark would measure only that limit.
        config["clientConnection"] |= {"qps": 5000, "burst": 5000}
        # A lease of its own is not waited for, and a long one outlasts a busy machine's pauses.
        if not login:
            config["leaderElection"]["resourceName"] += f"-{time.monotonic_ns()}"
        config["leaderElection"] |= {"leaseDuration": "120s", "renewDeadline": "100s"}
        if name == STOCK:
            config |= {"extenders": [], "profiles": [{"schedulerName": STOCK}]}
        path = self.cluster.directory / f"scheduler-{self.port}-{name}.json"
        path.write_text(json.dumps(config))
        command = [PREFIX / "bin/kube-scheduler", f"--config={path}", "--secure-port=0"]
        scheduler = self._program(name, command)
        scheduler.start()
        until(
            lambda: not wait or "acquired lease" in scheduler.log or scheduler.process.poll(), 180
        )
        assert scheduler.process.poll() is None, scheduler.log
        return scheduler

    def add_nodes(self, count, machine, config=None):
        """Add nodes with CPU 0 reserved, wait until they have published, and return their names."""
        settings = {"reservedSystemCPUs": "0", "publishTopology": True, **(config or {})}
        names = []
        for _ in range(count):
            self.cluster.add_node()
            own = self.cluster.settings() | settings
            node = self._stack.enter_context(simulated_node(machine, own, start=False))
            copy_credentials(node, own["kubeconfig"])
            node.port.request_timeout = 60  # On a busy machine, a late reply would fail open.
            node.daemon.start()
            names.append(name := self.cluster.node_name)
            self.nodes[name] = node
            status = node_status(node.machine)
            self.cluster.call("PATCH", f"/api/v1/nodes/{name}/status", {"status": status})
        for name in names if settings["publishTopology"] else ():
            until(lambda name=name: self.cluster.http.get(f"{TOPOLOGIES}/{name}").is_success)
        return names

    def submit(self, manifest, scheduler=SCHEDULER_NAME, labels=None, **spec):
        """Create a pod, with more fields in its spec."""
        body = pod_object(manifest, "")
        body["spec"] |= {"schedulerName": scheduler, **spec}
        body["metadata"]["labels"] = labels
        self._note(manifest)
        return self.cluster.call("POST", PODS, body)

    def objects(self, selector=""):
        items = self.cluster.call("GET", f"{PODS}?labelSelector={selector}")["items"]
        return {each["metadata"]["name"]: each for each in items}

    def sync(self, selector=""):
        """Start newly bound pods in a random order, and end those that are being deleted."""
        objects = self.objects(selector)
        names = list(objects)
        self._order.shuffle(names)
        for name in names:
            metadata, home = objects[name]["metadata"], objects[name]["spec"].get("nodeName")
            if "deletionTimestamp" in metadata:
                self.remove(name)
            elif home in self.nodes and name not in self.pods:
                node, self.homes[name] = self.nodes[home], home
                pod = Pod(node.runtime, self.manifests[name], uid=metadata["uid"])
                self.pods[name] = pod
                pod.start()
        return objects

    def run(self, manifest, **spec):
        """Submit a pod, wait until it has started, and return its node's name."""
        self.submit(manifest, **spec)
        return self.started(manifest.name)

    def started(self, name):
        until(lambda: self.sync() and name in self.pods)
        assert not self.pods[name].refusals
        return self.homes[name]

    def remove(self, name):
        if pod := self.pods.pop(name, None):
            pod.delete()
        self.cluster.delete_pod(self.manifests.pop(name))

    def resize(self, name, cpus):
        """Change a pod's size in the API and then on its node. Return whether the node agreed."""
        amounts = {"cpu": str(cpus)}
        container = {"name": "app", "resources": {"requests": amounts, "limits": amounts}}
        path = f"{pod_path(self.manifests[name])}/resize"
        self.cluster.call("PATCH", path, {"spec": {"containers": [container]}})
        agreed = self.pods[name].resize(cpus=cpus)
        self._note(self.pods[name].manifest)
        return agreed

    def _note(self, manifest):
        self.manifests[manifest.name] = manifest
        self.millicpus[manifest.name] = manifest.need.millicpus

    def _program(self, name, command):
        program = Program(command, self.cluster.directory / f"{name}-{self.port}.log")
        self._stack.callback(program.kill)
        return program


def node_status(machine):
    """Return the totals that kubelet would report for a machine with one CPU reserved."""
    memory = sum(node.memory_bytes for node in machine.numa.values())
    capacity = {"cpu": str(len(machine.cpus)), "memory": str(memory), "pods": "250"}
    return {"capacity": capacity, "allocatable": capacity | {"cpu": str(len(machine.cpus) - 1)}}


def why_unscheduled(pod):
    """Return the scheduler's message, if it has found no node for a Pod object."""
    for condition in pod["status"].get("conditions", ()):
        if condition["type"] == "PodScheduled" and condition.get("reason") == "Unschedulable":
            return condition["message"]
    return ""


def clear(cluster):
    """Delete all pods, nodes and their topologies."""
    for path in (f"{PODS}?gracePeriodSeconds=0", TOPOLOGIES, "/api/v1/nodes"):
        cluster.call("DELETE", path)


@contextmanager
def stand_in_cluster(cluster, seed=0):
    cluster.allow_topology()
    with ExitStack() as stack:
        yield StandInCluster(cluster, stack, seed)
