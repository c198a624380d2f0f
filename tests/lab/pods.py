"""Pods on the lab node. What they have is read from the kernel, and from Kubernetes."""

import json

from tests.lab.guest import eventually
from tests.lab.processes import LIST, cpulist, parse_processes

IDLE = "trap exit TERM; sleep inf & wait"
SPIN = "while :; do :; done"


def container(name, cpu=None, *, then=IDLE, requests=None, extra=None, **fields):
    """Its first command records every process that it can see."""
    limits = {"cpu": str(cpu), "memory": "64Mi", **(extra or {})} if cpu else {}
    return {
        "name": name,
        "image": "lab.test/busybox:1",
        "command": ["sh", "-c", f"{LIST}; echo recorded; {then}"],
        "resources": {"limits": limits, "requests": requests or {}},
        **fields,
    }


def sidecar(name, cpu):
    return container(name, cpu, restartPolicy="Always")


def manifest(name, cpu=None, *, app=None, annotations=None, **spec):
    return {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {
            "name": name,
            "annotations": {f"nri-cpuset/{key}": text for key, text in (annotations or {}).items()},
        },
        "spec": {
            "nodeName": "lab",
            "hostNetwork": True,  # Saves running the CNI plugins.
            "terminationGracePeriodSeconds": 1,
            "containers": [app or container("app", cpu)],
            **spec,
        },
    }


class Pod:
    def __init__(self, guest, created):
        self._guest, metadata = guest, created["metadata"]
        self.name = metadata["name"]
        # A static pod has another uid on its node than in the API.
        self.uid = metadata.get("annotations", {}).get("kubernetes.io/config.hash", metadata["uid"])
        below = {"Guaranteed": ""}.get(created["status"]["qosClass"], "*/")
        self.cgroup = f"/sys/fs/cgroup/kubepods*/{below}*pod{self.uid.replace('-', '?')}*"
        """A shell pattern that fits both cgroup drivers."""

    def __repr__(self):
        return f"<pod {self.name}>"

    def _status(self):
        return self._guest.get(f"/api/v1/namespaces/default/pods/{self.name}")["status"]

    def status(self, name="app"):
        status = self._status()
        kinds = ("containerStatuses", "initContainerStatuses", "ephemeralContainerStatuses")
        listed = [each for kind in kinds for each in status.get(kind, [])]
        found = [each for each in listed if each["name"] == name]
        assert found, status
        return found[0]

    def id(self, name="app"):
        return self.status(name)["containerID"].partition("://")[2]

    def scope(self, name="app"):
        return f"{self.cgroup}/*{self.id(name)}*"

    def owns(self, process):
        return self.uid in process.cgroup.replace("_", "-")

    def running(self, restarts=0):
        def check():
            status = self.status()
            assert "running" in status["state"], status
            assert status["restartCount"] >= restarts, status

        eventually(check)
        return self

    def refusal(self):
        def message():
            waiting = self.status()["state"].get("waiting", {})
            assert waiting.get("reason") == "CreateContainerError", self.status()
            return waiting["message"]

        return eventually(message)

    def cpus(self, name="app"):
        """What its first process is allowed now."""
        pid = f"$(find {self.scope(name)} -name cgroup.procs | xargs sort -n | head -1)"
        return cpulist(self._guest.sh(f"grep Cpus_allowed_list /proc/{pid}/status").split()[1])

    def log(self, name="app"):
        restarts = self.status(name)["restartCount"]
        lines = self._guest.sh(f"cat /var/log/pods/*_{self.uid}/{name}/{restarts}.log")
        return "\n".join(line.split(" ", 3)[3] for line in lines.splitlines())

    def logged(self, word, name="app"):
        def check():
            text = self.log(name)
            assert word in text
            return text

        return eventually(check)

    def first_sight(self, name="app"):
        """The processes that its first command saw: with hostPID, all of the node's."""
        return parse_processes(self.logged("recorded", name))

    def first_cpus(self, name="app"):
        (cpus,) = {each.cpus for each in self.first_sight(name) if each.cgroup == "/"}
        return cpus

    def exec(self, script, check=True):
        command = ["exec", self.name, "--container=app", "--", "sh", "-c", script]
        return self._guest.kubectl(*command, check=check)

    def quotas(self):
        """Its pod's, then its own."""
        lines = self._guest.sh(f"cat {self.cgroup}/cpu.max {self.scope()}/cpu.max").splitlines()
        return [line.split()[0] for line in lines]

    def throttled_when_busy(self):
        """Spin for a second, and return in how many periods it or its pod was throttled."""

        def total(key):
            text = self._guest.sh(f"grep -h {key} {self.cgroup}/cpu.stat {self.scope()}/cpu.stat")
            return sum(int(line.split()[1]) for line in text.splitlines())

        used, throttled = total("usage_usec"), total("nr_throttled")
        self.exec(f"for i in 1 2; do timeout 1 sh -c '{SPIN}' & done; wait")
        assert total("usage_usec") > used
        return total("nr_throttled") - throttled

    def ask_for(self, cpu, **more):
        size = {"cpu": str(cpu), **more}
        resized = {"name": "app", "resources": {"requests": size, "limits": size}}
        patch = json.dumps({"spec": {"containers": [resized]}})
        self._guest.kubectl("patch", "pod", self.name, "--subresource=resize", f"--patch={patch}")

    def resize(self, cpu):
        """Return its CPUs once its status shows the new size."""

        def check():
            resources = self.status()["resources"]
            assert resources["requests"]["cpu"] == resources["limits"]["cpu"] == str(cpu)
            assert not self._resize_conditions()

        self.ask_for(cpu)
        eventually(check)
        return self.cpus()

    def _resize_conditions(self):
        return [each for each in self._status()["conditions"] if "Resize" in each["type"]]

    def resize_refusal(self):
        def message():
            errors = [each for each in self._resize_conditions() if each.get("reason") == "Error"]
            assert errors, self._resize_conditions()
            return errors[0]["message"]

        return eventually(message)

    def crash(self):
        """Kill it, and wait for its successor."""
        restarts = self.status()["restartCount"]
        self._guest.sh(f"echo 1 | tee {self.scope()}/cgroup.kill")
        self.running(restarts + 1)
