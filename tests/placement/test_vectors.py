"""Answers recorded from kubelet, through the code that the daemon runs."""

import pytest

from nri_plugin.placement.hints import ANY, ListedHints
from nri_plugin.placement.merge import merge
from nri_plugin.placement.request import Refusal
from nri_plugin.topology.cpuset import CpuSet
from tests.placement.support import (
    bundled,
    bundled_layout,
    cpus,
    enabled,
    place,
    policy,
    vectors,
    vectors_by_machine,
)


def merged(vector):
    providers = []
    for provider in vector["providers"]:
        for name, hints in (provider or {}).items():
            if hints is not None:
                masks = [(cpus(mask).mask if mask else ANY, flag) for mask, flag in hints]
                liked = [mask for mask, preferred in masks if preferred]
                others = [mask for mask, preferred in masks if not preferred]
                providers.append(ListedHints(name, liked, others))
    closest = "prefer-closest-numa-nodes" in enabled(vector["options"])
    rules = policy(topology=vector["policy"], strategy="kubelet", prefer_closest=closest)
    return merge(bundled_layout(vector["machine"]), providers, rules)


@pytest.mark.parametrize("group", vectors_by_machine("merge"))
def test_merges_equal_kubelets(group):
    for vector in group:
        result = merged(vector)
        mask = str(CpuSet(min(result.masks))) if result.masks else None
        expected = vector["mask"], vector["preferred"], vector["admit"]
        assert (mask, result.preferred, result.admitted) == expected, vector


def replay(trace):
    """Each step that adds a pod, with our answer: CPUs or a Refusal."""
    config, machine, owned = trace["config"], bundled(trace["machine"]), {}
    options = enabled(config["cpuManagerPolicyOptions"])
    rules = policy(
        *options,
        topology=config["topologyManagerPolicy"],
        strategy="kubelet",
        prefer_closest="prefer-closest-numa-nodes"
        in enabled(config["topologyManagerPolicyOptions"]),
    )
    state = {
        "reserved": config["reservedSystemCPUs"],
        "strict": "strict-cpu-reservation" in options,
    }
    for step in trace["steps"]:
        if "remove" in step:
            del owned[step["remove"]]
            continue
        try:
            taken = CpuSet.union(owned.values())
            owned[step["add"]] = place(machine, step["cpus"], rules, taken=taken, **state).cpus
        except Refusal as refusal:
            yield step, refusal
        else:
            yield step, owned[step["add"]]


@pytest.mark.parametrize("trace", vectors("traces"), ids=lambda trace: trace["machine"])
def test_traces_equal_kubelets_up_to_a_defect(trace):
    for step, answer in replay(trace):
        if "defect" in step:
            break
        if "result" in step:
            assert str(answer) == step["result"], (trace["config"], step)
        elif step["error"] == "UnexpectedAdmissionError":
            assert answer.reason == "NotEnoughCPUs", step
        else:
            assert answer.reason == step["error"], step
            assert step["message"] in answer.problem
