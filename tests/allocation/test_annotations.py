import pytest

from nri_plugin.allocation.annotations import read_pod_options
from nri_plugin.placement.request import Refusal
from tests.allocation.world import M16, rules


def read(annotations, *node_options):
    ours = {f"nri-cpuset/{key}": value for key, value in annotations.items()}
    return read_pod_options(ours, "app", rules(M16, "0", *node_options))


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
