"""kubelet's recorded admissions, through NRI."""

import signal
from itertools import groupby

import pytest

from nri_plugin.simulation.manifest import make_pod
from tests.daemon.support import wait_until
from tests.placement.support import vectors

TRACES = sorted((t for t in vectors("traces") if "defect" not in t), key=lambda t: t["machine"])
BY_MACHINE = {name: list(traces) for name, traces in groupby(TRACES, lambda t: t["machine"])}


@pytest.mark.parametrize("machine", BY_MACHINE)
def test_every_trace_gives_kubelets_answers(make_node, machine):
    node = make_node(machine)
    for reloads, trace in enumerate(BY_MACHINE[machine], 1):
        node.configure({**trace["config"], "placement": "kubelet"})
        node.daemon.signal(signal.SIGHUP)
        wait_until(lambda n=reloads: node.daemon.log.count("reloaded the config") == n)
        pods = {}
        for step in trace["steps"]:
            if "remove" in step:
                pods.pop(step["remove"]).delete()
                continue
            pod = pods[step["add"]] = node.run(make_pod(step["add"], step["cpus"]))
            if "result" in step:
                assert str(pod.cpus()) == step["result"]
            elif step["error"] == "UnexpectedAdmissionError":
                assert "not enough cpus available to satisfy request" in pod.refusals["app"]
            else:
                assert step["error"] in pod.refusals["app"]
        for pod in pods.values():
            pod.delete()
