"""The lab node with the chart in place of the service."""

import json
import os
import re
import subprocess
import time
from contextlib import contextmanager

from tests.chart import helm
from tests.examples import BASH, ROOT, Place, examples_for
from tests.lab import product
from tests.lab.guest import PATIENCE_S, STATE, eventually
from tests.lab.node import Node

LOGS = "/var/log/pods/kube-system_nri-cpuset-*/*/*.log"
_DAEMON = "'chart [s]erve'"
"""A pattern for `pgrep -f`, which the shell that runs it does not match."""
_WAIT = ("--wait", f"--timeout={2 * PATIENCE_S}s")
_SYSTEMCTL = re.compile(r"systemctl (start|stop|restart) nri-cpuset")
_COMMAND = "/usr/local/bin/nri-cpuset"
_COMMAND_IN_POD = """#!/bin/sh
id=$(grep -oE '[0-9a-f]{64}' /proc/$(pgrep -of 'chart [s]upervise')/cgroup)
exec runc --root=/run/containerd/runc/k8s.io exec "$id" nri-cpuset "$@"
"""


def example(words):
    """The one shell example of the chart that has these words."""
    (found,) = [each for each in examples_for(Place.CLUSTER) if words in each.script]
    return found


def import_image(node):
    """Build the checkout's image, and stand in for the registry `localhost`."""
    build = [product.CHECKOUT / "packaging/build", "image", f"--out={product.SHARE}/image"]
    archive = subprocess.run(build, check=True, stdout=subprocess.PIPE, text=True).stdout.strip()
    node.sh(f"ctr -n k8s.io images import --local /share/image/{os.path.basename(archive)}")


def import_kube_scheduler(node):
    """Make the image that the chart names from the guest's own kube-scheduler and its loader."""
    image = f"registry.k8s.io/kube-scheduler:{node.get('/version')['gitVersion']}"
    node.sh(
        "root=$(mktemp -d -p /usr/local); chmod 755 $root; mkdir $root/{bin,lib64}; "
        "ln /usr/local/bin/kube-scheduler $root/bin/; cp /lib64/ld-linux* $root/lib64/; "
        f"lab-import {image} $root kube-scheduler; rm -r $root"
    )


@contextmanager
def charted(service, **values):
    """Take the service off its node, and yield that with the chart, installed as the README says.

    `values` are then set, and stay through every `upgrade`. Afterwards the service is back.
    """
    helm.install()
    node = ChartNode(service, values)
    with node.tidily():
        import_image(node)
        node.undo.callback(service.sh, product.README_COMMANDS[-1])
        service.sh("nri-cpuset uninstall")
        node.traces_when_bare = node.traces()
        node.undo.callback(node.discard)
        node.write(_COMMAND, _COMMAND_IN_POD)
        node.sh(f"chmod +x {_COMMAND}")
        node.as_printed("helm install")
        if values:
            node.upgrade()
        yield node
    node.hang_up()


class ChartNode(Node):
    """Does with Helm and kubectl what `Node` does with systemd, so that one test serves both.

    That includes the scripts `systemctl start`, `stop` and `restart nri-cpuset`. In the guest,
    `nri-cpuset` runs in the pod.
    """

    def __init__(self, service, values):
        super().__init__()
        self._service, self._values = service, values
        self._added = {}
        self.traces_when_bare = set()

    def neighbours(self):
        return self._service.neighbours()

    def drain(self):
        self._service.drain()

    def as_printed(self, words, check=True):
        """Run an example beside the lab, as a user would from a clone."""
        environment = os.environ | {
            "PATH": f"{helm.HELM.parent}:{STATE}:{os.environ['PATH']}",
            "KUBECONFIG": str(STATE / "kubeconfig"),
            "KUBECACHEDIR": str(STATE / "cache"),
            "REGISTRY": "localhost",
            "NODE": "lab",
        }
        command = [*BASH, example(words).script]
        done = subprocess.run(
            command, cwd=ROOT, env=environment, input="", capture_output=True, text=True
        )
        assert not (check and done.returncode), done.stdout + done.stderr
        return done

    def helm(self, *arguments, **options):
        return helm.helm(*arguments, kubeconfig=STATE / "kubeconfig", **options)

    def upgrade(self, *, wait=True, **values):
        """Set the release's values to these, on top of those that `charted` was given."""
        self._added, config = values, self._values.get("config", {}) | values.get("config", {})
        values = self._values | values | {"config": config}
        flags = ("--install", "--reset-values", *(_WAIT if wait else ()))
        self.helm("upgrade", helm.NAME, helm.CHART, *flags, values=values)

    def discard(self):
        """Leave nothing of the release, in whatever state a test has left it."""
        if self.helm("uninstall", helm.NAME, "--no-hooks", check=False).returncode == 0:
            eventually(lambda: not self.daemon_pods())
        ours = ("--selector=app.kubernetes.io/name=nri-cpuset", "--wait=false")
        self.in_namespace("delete", "daemonsets,jobs", *ours)
        eventually(lambda: self.attempt("pgrep -f 'nri.* [c]hart '").returncode == 1)

    def in_namespace(self, *arguments, **options):
        return self.kubectl(f"--namespace={helm.NAMESPACE}", *arguments, **options)

    def daemon_pods(self):
        selector = "labelSelector=app.kubernetes.io/component=daemon"
        return self.get(f"/api/v1/namespaces/{helm.NAMESPACE}/pods?{selector}")["items"]

    def daemon_pod(self, ready=True):
        """Wait until there is one pod, running and as ready as asked, and return it."""

        def check():
            pods = self.daemon_pods()
            assert len(pods) == 1, pods
            assert "deletionTimestamp" not in pods[0]["metadata"]
            states = pods[0]["status"].get("containerStatuses", [])
            assert [("running" in x["state"], x["ready"]) for x in states] == [(True, ready)], pods
            return pods[0]

        return eventually(check)

    def exec(self, *command, **options):
        target = f"daemonset/{helm.NAME}"
        return self.in_namespace("exec", "--stdin", target, "--", *command, **options)

    def hurry_kubelet(self):
        """Any change to a pod makes kubelet renew its ConfigMap, which can else take a minute."""
        selector = "--selector=app.kubernetes.io/component=daemon"
        self.in_namespace("annotate", "pods", selector, "--overwrite", f"lab={time.time()}")

    def sh(self, script, text=""):
        if not (match := _SYSTEMCTL.fullmatch(script)):
            return super().sh(script, text)
        if match[1] == "restart":
            self.in_namespace("delete", "pod", self.daemon_pod()["metadata"]["name"])
        else:
            selector = {"lab": "nowhere" if match[1] == "stop" else None}
            patch = json.dumps({"spec": {"template": {"spec": {"nodeSelector": selector}}}})
            self.in_namespace("patch", "daemonset", helm.NAME, f"--patch={patch}")
        eventually(lambda: not self.daemon_pods()) if match[1] == "stop" else self.daemon_pod()
        return ""

    @contextmanager
    def without_daemon(self):
        supervisor = self.sh("pgrep -of 'chart [s]upervise'")
        self.sh(f"kill -STOP {supervisor}; kill -9 {self.service('MainPID')}")
        try:
            yield
        finally:
            self.sh(f"kill -CONT {supervisor}")

    def service(self, key, unit="nri-cpuset"):
        if (key, unit) == ("MainPID", "nri-cpuset"):
            return self.attempt(f"pgrep -of {_DAEMON}").stdout.strip() or "0"
        return super().service(key, unit)

    def journal(self, *options):
        return self.sh(f"cut -d' ' -f4- {LOGS}")

    def configure(self, **settings):
        self.undo.callback(self._set_config, self._added.get("config", {}))
        self._set_config(settings)

    def _set_config(self, settings):
        def loaded():
            return self.attempt(f"grep -hE 'reloaded the config|registered with' {LOGS}").stdout

        def is_in_force():
            self.hurry_kubelet()
            time.sleep(2)
            return loaded() not in ("", before)

        if settings != self._added.get("config", {}):
            before = loaded()
            self.upgrade(config=settings)
            eventually(is_in_force)
            self.daemon_pod()

    def traces(self):
        """The node's files that are named after us, and all that restricts a cgroup's CPUs."""
        cpusets = "/sys/fs/cgroup/*/cpuset.cpus /sys/fs/cgroup/kubepods*/*/cpuset.cpus"
        searches = (
            "find /run /var/lib /etc -xdev -maxdepth 4 -name '*nri-cpuset*'",
            "grep -rls ^AllowedCPUs /run/systemd/system*",
            "grep -Hvx 100 /sys/fs/cgroup/{system.slice,user.slice,init.scope}/cpu.weight",
            f"grep -sHvE '^(0-15)?$' {cpusets}",
        )
        return set(self.attempt("; ".join(searches)).stdout.split())
