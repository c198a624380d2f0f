import tracemalloc
from dataclasses import replace

import pytest

from nri_plugin.allocation.annotation_index import (
    MAX_KEYS,
    MAX_MISSPELT,
    MAX_TOTAL,
    near_names,
    ours,
)
from nri_plugin.allocation.annotations import NAMES, OF_HOST
from nri_plugin.allocation.container_options import read_pod_options, read_running_options
from nri_plugin.nri.annotations import decode_ours, encode_all
from nri_plugin.placement.policy import Scope
from nri_plugin.placement.request import Refusal
from nri_plugin.protos import nri_pb2
from tests.allocation.world import M16, rules


def prefixed(annotations):
    return {f"nri-cpuset/{key}": value for key, value in annotations.items()}


def read(annotations, *node_options):
    return read_pod_options(prefixed(annotations), "app", rules(M16, "0", *node_options))


def read_running(annotations, *node_options):
    return read_running_options(prefixed(annotations), "app", rules(M16, "0", *node_options), "a")


@pytest.mark.parametrize(
    ("annotations", "exclusive"),
    [
        pytest.param({"exclusive": " False\n"}, "false", id="case and spaces do not matter"),
        pytest.param({"exclusive": "false", "exclusive.app": "true"}, "true", id="its own wins"),
        pytest.param({"exclusive.other": "false"}, "true", id="another's is not its own"),
        pytest.param({"nonsense.other": "x"}, "true", id="nor is another's mistake"),
    ],
)
def test_which_annotation_applies(annotations, exclusive):
    assert read(annotations).exclusive == exclusive


@pytest.mark.parametrize(
    ("text", "seconds"),
    [("5s", 5), ("5", 5), ("1m", 60), ("500ms", 0.5), ("1s500ms", 1.5), (" 2.5 S", 2.5), ("0", 0)],
)
def test_delays(text, seconds):
    assert read({"scale-down-delay": text}).notice_s == seconds


def test_own_options_replace_the_nodes_but_for_those_that_protect_others():
    node = "full-pcpus-only", "prefer-align-cpus-by-uncorecache"
    options = read({"cpu-options": "distribute-cpus-across-numa=true,"}, *node).policy.options
    assert options == {"full-pcpus-only", "distribute-cpus-across-numa"}


@pytest.mark.parametrize(
    ("annotations", "message"),
    [
        ({"exclusiv": "true"}, "did you mean 'exclusive'"),
        ({"exclusive": "requird"}, "did you mean 'required'"),
        ({"topology-policy": "single-numa"}, "did you mean 'single-numa-node'"),
        ({"cpu-options": "idle-sibling"}, "did you mean 'idle-siblings'"),
        ({"cpu-options": "idle-siblings=maybe"}, "true or false"),
        ({"cpu-options": "full-pcpus-only=false"}, "protects other pods"),
        ({"cpu-options": "strict-cpu-reservation"}, "only for the whole node"),
        ({"cpu-options": "distribute-cpus-across-cores"}, "with this node's settings"),
        ({"scale-down-delay": "61s"}, "limit of 60s"),
        ({"scale-down-delay": "-1s"}, "not a duration"),
        ({"scale-down-delay": "1.2.3s"}, "not a duration"),
        ({"scale-down-delay": ""}, "not a duration"),
        ({"near": " , "}, "name a network interface"),
        ({"near": "a," * 17}, "more than 16"),
        ({"near": "x" * 1025}, "longer than 1024"),
        ({"exclusive": "\x1b[2J"}, r"'\\x1b\[2J'"),
    ],
)
def test_a_mistake_refuses_the_container_and_says_why(annotations, message):
    with pytest.raises(Refusal, match=message):
        read(annotations, "full-pcpus-only")


@pytest.mark.parametrize(
    ("patterns", "namespace", "allowed"),
    [
        (("telco",), "telco", True),
        (("telco",), "telco-2", False),
        (("db", "telco-*"), "telco-2", True),
        (("*-prod",), "a-prod-copy", False),
        (("*",), "any", True),
        ((), "any", False),
    ],
)
def test_who_may_use_an_annotation(patterns, namespace, allowed):
    node = replace(rules(M16, "0"), allowed_annotations={"near": patterns})
    annotations = prefixed({"NEAR.app": "eth0", "exclusive": "required"})
    if allowed:
        assert read_pod_options(annotations, "app", node, namespace=namespace).near == ("eth0",)
    else:
        with pytest.raises(Refusal, match=rf"'{namespace}'.*allowAnnotations\.near"):
            read_pod_options(annotations, "app", node, namespace=namespace)
    assert read_pod_options(annotations, "other", node, namespace=namespace).exclusive == "required"
    running, yielded = read_running_options(annotations, "app", node, namespace)
    assert (running.near, yielded) == (("eth0",), ())


@pytest.mark.parametrize(
    ("node", "holding", "yielding"),
    [
        pytest.param(
            ["full-pcpus-only"],
            {"exclusive": "false", "topology-policy": "none"},
            {"cpu-options": "distribute-cpus-across-cores"},
            id="the node has gained an option",
        ),
        pytest.param(
            ["align-by-socket"],
            {"near": "eth0"},
            {"topology-policy": "single-numa-node"},
            id="the topology policy is the one in conflict",
        ),
        pytest.param(
            ["align-by-socket"],
            {"topology-policy": "single-numa-node", "cpu-options": ""},
            {},
            id="one annotation lifts the other's conflict",
        ),
        pytest.param(
            [],
            {"topology-policy": "single-numa-node"},
            {"cpu-options": "align-by-socket"},
            id="of two in conflict only one yields",
        ),
        pytest.param(
            [],
            {"exclusive": "false"},
            {"exclusive.app": "nope", "neer": "a", "nere": "a", "scale-down-delay": "1h"},
            id="the pod's stands in for the container's own mistake",
        ),
        pytest.param([], {"near": "x" * 1025, "near.app": "a"}, {}, id="a loser's mistake is moot"),
    ],
)
def test_for_a_running_container_only_what_is_wrong_yields(node, holding, yielding):
    options, sentences = read_running(holding | yielding, *node)
    assert options == read(holding, *node)
    assert sorted(each.split("'")[1] for each in sentences) == sorted(prefixed(yielding))


OPEN = replace(rules(M16, "0"), allowed_annotations=dict.fromkeys(OF_HOST, ("telco",)))


@pytest.mark.parametrize(
    ("name", "value", "field", "meaning"),
    [
        ("quiet", "true", "quiet", True),
        ("own-interrupts", "True", "own_interrupts", True),
        ("load-balancing", "false", "load_balancing", False),
        ("max-wakeup-latency", "0", "max_wakeup_us", 0),
        ("max-wakeup-latency", "29us", "max_wakeup_us", 29),
        ("max-wakeup-latency", "1.5ms", "max_wakeup_us", 1500),
        ("governor", " Performance", "governor", "performance"),
    ],
)
def test_what_changes_the_host_holds_only_where_it_is_allowed(name, value, field, meaning):
    annotations, closed = prefixed({name: value}), rules(M16, "0")
    options = read_pod_options(annotations, "app", OPEN, namespace="telco")
    assert getattr(options, field) == meaning
    assert read_running_options(annotations, "app", OPEN, "telco") == (options, ())
    for node, namespace in ((closed, "telco"), (OPEN, "other")):
        with pytest.raises(Refusal, match=rf"allowAnnotations\.{name}"):
            read_pod_options(annotations, "app", node, namespace=namespace)
        running, (sentence,) = read_running_options(annotations, "app", node, namespace)
        assert running == read({})
        assert f"allowAnnotations.{name}" in sentence


@pytest.mark.parametrize(
    ("annotations", "message"),
    [
        ({"quiet": "very"}, "true or false"),
        ({"max-wakeup-latency": "10"}, "such as 10us"),
        ({"max-wakeup-latency": "2s"}, "limit of 1s"),
        ({"governor": "../x"}, "not the name of a governor"),
    ],
)
def test_a_mistake_in_what_changes_the_host_refuses_too(annotations, message):
    with pytest.raises(Refusal, match=message):
        read_pod_options(prefixed(annotations), "app", OPEN, namespace="telco")


def for_containers(name, count, value):
    return {f"{name}.c{number}": value for number in range(count)}


@pytest.mark.parametrize(
    ("ballast", "limit", "exclusive"),
    [
        pytest.param(for_containers("x", 15000, ""), MAX_KEYS, "false", id="junk is dropped"),
        pytest.param(for_containers("x", 9, "a" * 1000), MAX_TOTAL, "false", id="long junk too"),
        pytest.param(for_containers("near", 99, "a"), MAX_KEYS, "required", id="the pod's hold"),
        pytest.param(for_containers("x", 9, ""), MAX_MISSPELT, "false", id="unknown names"),
        pytest.param({"x" * 9000: ""}, MAX_TOTAL, "false", id="a long key"),
    ],
)
def test_past_the_limits_a_new_container_is_refused_and_a_running_one_reported(
    ballast, limit, exclusive
):
    annotations = ballast | {"exclusive": "required", "exclusive.app": "false"}
    with pytest.raises(Refusal, match=f"more than {limit} "):
        read(annotations)
    options, (sentence,) = read_running(annotations)
    assert options.exclusive == exclusive
    assert f"more than {limit} " in sentence
    assert read_running(dict(reversed(annotations.items()))) == (options, (sentence,))


def test_up_to_the_limits_all_count_and_others_annotations_do_not():
    own = prefixed(for_containers("near", MAX_KEYS, "eth0"))
    kept = ours(own | for_containers("example.com/x", 15000, "a"))
    assert kept == own
    assert read_pod_options(kept, "c99", rules(M16, "0")).near == ("eth0",)
    assert near_names(kept) == ["eth0"] * 16


@pytest.mark.parametrize(
    "annotations",
    [
        pytest.param(for_containers("x", 15000, ""), id="many keys"),
        pytest.param(dict.fromkeys(NAMES, "a" * 50000), id="huge values"),
        pytest.param(dict.fromkeys(NAMES, "\U0001f600" * 1024), id="wide characters"),
        pytest.param(for_containers("near", MAX_KEYS, "a" * 62), id="just within the limits"),
        pytest.param(
            {f"x.{n:01000}": "" for n in range(MAX_MISSPELT)}, id="misspelt and within them"
        ),
    ],
)
def test_the_worst_pod_is_kept_in_little_memory(annotations):
    message = nri_pb2.PodSandbox(annotations=encode_all(prefixed(annotations)))
    tracemalloc.start()
    try:
        kept = decode_ours(message.annotations)
        size, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert kept
    assert size < 24 << 10


def test_under_pod_scope_near_needs_allowing_whichever_container_it_names():
    node = replace(rules(scope=Scope.POD), allowed_annotations={"near": ()})
    with pytest.raises(Refusal, match=r"allowAnnotations\.near"):
        read_pod_options(prefixed({"near.nobody": "eth0"}), "app", node)
