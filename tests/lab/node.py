"""The lab node with the product on it: 16 CPUs, 0-7 and 8-15 by NUMA node, siblings adjacent."""

import json
from contextlib import ExitStack, contextmanager

from prometheus_client.parser import text_string_to_metric_families

from tests.lab.guest import Guest, eventually
from tests.lab.pods import Pod, container, manifest
from tests.lab.processes import LIST, parse_processes

ALL = frozenset(range(16))
NUMA = (frozenset(range(8)), frozenset(range(8, 16)))
CONFIG = "/etc/nri-cpuset/config.yaml"
KUBELET_CONFIG = "/etc/kubernetes/kubelet.yaml"
CONTAINERD_CONFIG = "/etc/containerd/config.toml"
OUR_CGROUP = "/sys/fs/cgroup/system.slice/nri-cpuset.service"
FORGET_POLICY = (
    "systemctl stop kubelet; rm /var/lib/kubelet/cpu_manager_state; systemctl start kubelet"
)

_NEIGHBOURS = (
    manifest("best-effort"),
    manifest("burstable", app=container("app", requests={"cpu": "100m"})),
    manifest("fractional", "500m"),
)


class Node(Guest):
    def __init__(self):
        super().__init__()
        self._pods, self._neighbours = [], []

    @contextmanager
    def tidily(self):
        """Delete the pods made inside, and then undo the rest."""
        outer = self.undo, self._pods
        self.undo, self._pods = ExitStack(), []
        try:
            with self.undo:
                try:
                    yield self
                finally:
                    self.delete(*self._pods)
        finally:
            self.undo, self._pods = outer

    def _create(self, manifests):
        text = "".join(map(json.dumps, manifests))
        self.kubectl("create", "--validate=false", "--filename=-", text=text)
        return [self.pod(each["metadata"]["name"]) for each in manifests]

    def pod(self, name):
        return Pod(self, self.get(f"/api/v1/namespaces/default/pods/{name}"))

    def create(self, *manifests):
        pods = self._create(manifests)
        self._pods += pods
        return pods

    def run(self, *manifests):
        return [pod.running() for pod in self.create(*manifests)]

    def delete(self, *pods):
        """Returns once their cgroups are gone."""
        if pods:
            names = [pod.name for pod in pods]
            self.kubectl("delete", "pod", "--force", "--wait=false", "--ignore-not-found", *names)
            cgroups = " ".join(pod.cgroup for pod in pods)
            eventually(lambda: not self.sh(f"shopt -s nullglob; echo {cgroups}"))
            self._pods = [pod for pod in self._pods if pod not in pods]

    def neighbours(self):
        """A shared pod of each QoS class. They stay from test to test."""
        if not self._neighbours:
            self._neighbours = [pod.running() for pod in self._create(_NEIGHBOURS)]
        return self._neighbours

    def drain(self):
        self.delete(
            *(Pod(self, each) for each in self.get("/api/v1/namespaces/default/pods")["items"])
        )
        self._neighbours = []

    def use_cgroupfs(self):
        """Drain the node, and switch it to the cgroupfs driver for the time of the test."""

        def restart_empty(old_root):
            self.drain()
            self.sh(f"systemctl stop kubelet; {old_root}; systemctl restart containerd kubelet")

        self.undo.callback(restart_empty, "find /sys/fs/cgroup/kubepods -depth -type d -delete")
        self.edit(CONTAINERD_CONFIG, "SystemdCgroup = true", "SystemdCgroup = false")
        self.edit(KUBELET_CONFIG, "cgroupDriver: systemd", "cgroupDriver: cgroupfs")
        restart_empty("systemctl stop kubepods.slice")
        self.connected()

    def processes(self):
        return parse_processes(self.sh(f"{LIST} || true"))

    def masks_of(self, pod, name="app"):
        """What each process of a container is allowed, by pid."""
        identity = pod.id(name)
        return {each.pid: each.cpus for each in self.processes() if identity in each.cgroup}

    def pool(self):
        """What the neighbours' processes are allowed, which has to be the same for all."""
        neighbours, processes = self.neighbours(), self.processes()
        masks = [{each.cpus for each in processes if pod.owns(each)} for pod in neighbours]
        assert all(len(own) == 1 and own == masks[0] for own in masks), masks
        return masks[0].pop()

    def intruders(self, pod, name="app"):
        """The processes of other pods that are allowed on this container's CPUs."""
        cpus = pod.cpus(name)
        others = [each for each in self.processes() if each.in_a_pod and not pod.owns(each)]
        assert others
        return [each for each in others if each.cpus & cpus]

    def samples(self, name):
        """A metric's labels and values."""
        text = self.sh("busybox wget -qO- http://127.0.0.1:9437/metrics")
        families = text_string_to_metric_families(text + "\n")
        samples = [x for each in families for x in each.samples if x.name == f"nri_cpuset_{name}"]
        assert samples, f"no metric {name}"
        return [(each.labels, each.value) for each in samples]

    def metric(self, name, **labels):
        """The sum over its other labels."""
        return sum(value for has, value in self.samples(name) if labels.items() <= has.items())

    def connected(self):
        eventually(lambda: self.metric("connected") == 1)

    @contextmanager
    def without_daemon(self):
        """Kill the daemon outright, and keep it from coming back meanwhile."""
        self.sh(f"kill -9 {self.service('MainPID')}; systemctl stop nri-cpuset")
        try:
            yield
        finally:
            self.sh("systemctl start nri-cpuset")

    def heartbeat(self):
        lease = self.get("/apis/coordination.k8s.io/v1/namespaces/kube-node-lease/leases/lab")
        return lease["spec"]["renewTime"]

    def assert_ready(self, since):
        """kubelet is healthy, and has renewed its lease after this heartbeat."""
        eventually(lambda: self.heartbeat() > since, patience=40)  # Then a node counts as lost.
        assert self.sh("busybox wget -qO- http://127.0.0.1:10248/healthz") == "ok"
        conditions = self.get("/api/v1/nodes/lab")["status"]["conditions"]
        assert [each["type"] for each in conditions if each["status"] == "True"] == ["Ready"]

    def service(self, key, unit="nri-cpuset"):
        return self.sh(f"systemctl show --value --property={key} {unit}")

    def journal(self, *options):
        return self.sh(f"journalctl --no-pager --unit=nri-cpuset {' '.join(options)}")

    def configure(self, **settings):
        self.undo.callback(self.reload)
        installed = {"reservedSystemCPUs": "0", "kubeconfig": "/etc/kubernetes/kubelet.conf"}
        self.write(CONFIG, json.dumps(installed | settings))
        self.reload()

    def reload(self):
        def reloads():
            return self.journal("--boot", "--output=cat").count("reloaded the config")

        before = reloads()
        self.sh("systemctl reload nri-cpuset")
        eventually(lambda: reloads() > before)

    def doctor(self, wrapper="{}"):
        result = self.attempt(wrapper.format("nri-cpuset doctor --json"))
        checks = {each["name"]: each for each in json.loads(result.stdout)["checks"]}
        failed = {name: each for name, each in checks.items() if each["verdict"] == "fail"}
        assert result.returncode == bool(failed)
        return failed
