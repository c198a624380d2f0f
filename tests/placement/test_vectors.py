"""Answers recorded from kubelet, through the code that the daemon runs."""

import pytest

from nri_plugin.placement.hints import ListedHints
from nri_plugin.placement.merge import merge
from nri_plugin.placement.request import Refusal
from nri_plugin.topology.cpuset import CpuSet
from tests.placement.support import (
    bundled,
    bundled_tables,
    cpus,
    enabled,
    place,
    policy,
    vectors,
    vectors_by_machine,
)


class Indifferent(ListedHints):
    """Hints of which a preferred one has no mask, and so goes with every set of nodes."""

    complete = False

    def prefers(self, nodes):
        return True


def providers_for(name, hints, everywhere):
    """Express kubelet's hint without a mask, which none of our own providers gives."""
    if hints == [[None, True]]:
        return []
    if hints == [[None, False]]:
        return [ListedHints(name, [], [])]
    masks = [(cpus(mask).mask if mask else everywhere, flag) for mask, flag in hints]
    liked = [mask for mask, preferred in masks if preferred]
    others = [mask for mask, preferred in masks if not preferred]
    return [(Indifferent if [None, True] in hints else ListedHints)(name, liked, others)]


def merged(vector):
    tables, providers = bundled_tables(vector["machine"]), []
    for provider in vector["providers"]:
        for name, hints in (provider or {}).items():
            if hints is not None:
                providers += providers_for(name, hints, tables.all_nodes)
    closest = "prefer-closest-numa-nodes" in enabled(vector["options"])
    rules = policy(topology=vector["policy"], strategy="kubelet", prefer_closest=closest)
    return merge(tables, providers, rules)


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
