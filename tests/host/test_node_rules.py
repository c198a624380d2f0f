import pytest

from nri_plugin.errors import UserError
from nri_plugin.host.node_rules import read_rules, require_cgroup_v2
from nri_plugin.placement.resources import Resources
from tests.trees import CPU, NODE, eight_cpus, parse_config, write_tree

KUBELET = "var/lib/kubelet/config.yaml"
UNIT = "etc/systemd/system/kubelet.service"
STRICT = "cpuManagerPolicyOptions: [strict-cpu-reservation]\n"


@pytest.fixture
def node(tmp_path):
    def make(text="", files=None):
        write_tree(tmp_path, eight_cpus() | {KUBELET: "maxPods: 110"} | (files or {}))
        return parse_config(text.encode(), tmp_path / "config.yaml", tmp_path)

    return make


@pytest.mark.parametrize(
    ("text", "files", "reserved"),
    [
        pytest.param("reservedSystemCPUs: 3", {KUBELET: "["}, "3", id="our list needs no file"),
        pytest.param("kubeReserved: {cpu: 2}", {KUBELET: None}, "0,4", id="nor does our amount"),
        pytest.param(
            "",
            {KUBELET: "{reservedSystemCPUs: '2,6', kubeReserved: {cpu: '4'}}"},
            "2,6",
            id="kubelet's list beats its amounts",
        ),
        pytest.param(
            "",
            {KUBELET: "{kubeReserved: {cpu: 600m}, systemReserved: {cpu: 500m}}"},
            "0,4",
            id="amounts are added, rounded up and packed",
        ),
        pytest.param(
            "",
            {KUBELET: "{reservedSystemCPUs: '2', maxPods: 110, maxPods: 250}"},
            "2",
            id="kubelet's file may repeat a key",
        ),
        pytest.param(
            "",
            {KUBELET: "reservedSystemCPUs: '2'", "proc/9/cmdline": "kubelet\0--reserved-cpus=3\0"},
            "3",
            id="kubelet's flags count",
        ),
        pytest.param(
            "",
            {UNIT: "ExecStart=/bin/kubelet --config-dir /d", "d/a.conf": "reservedSystemCPUs: '5'"},
            "5",
            id="so do its drop-ins, before it has started",
        ),
        pytest.param("", {f"{CPU}/online": "1-7"}, "1", id="else the lowest online CPU"),
        pytest.param("isolatedCPUs: 0-1", {}, "2", id="which is not an isolated one"),
        pytest.param(
            "reservedSystemCPUs: 0,7", {f"{CPU}/online": "0-6"}, "0", id="one may be offline"
        ),
    ],
)
def test_reserved_cpus(node, text, files, reserved):
    assert str(read_rules(node(text, files)).reserved) == reserved


@pytest.mark.parametrize(("text", "isolated"), [("", "6-7"), ("isolatedCPUs: ''", "")])
def test_the_config_overrides_the_kernels_isolated_cpus(node, text, isolated):
    rules = read_rules(node(text, {f"{CPU}/isolated": "6-7"}))
    assert str(rules.isolated) == str(rules.machine.isolated) == isolated


def test_the_rules_say_who_may_use_an_annotation(node):
    assert read_rules(node("allowAnnotations: {near: a}")).allowed_annotations == {"near": ("a",)}


def test_capacity_leaves_out_huge_pages_and_reserved_memory(node):
    config = node(
        "reservedMemory: [{numaNode: 0, limits: {memory: 1Gi, hugepages-1Gi: 1Gi}}]",
        {f"{NODE}/node0/hugepages/hugepages-1048576kB/nr_hugepages": "2"},
    )
    assert read_rules(config).capacity == {
        0: Resources(memory=1 << 30, scalars={"hugepages-1Gi": 1 << 30}),
        1: Resources(memory=4 << 30),
    }


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("reservedSystemCPUs: 0,8", "names 8, but this machine's CPUs are 0-7"),
        ("isolatedCPUs: 9", "isolatedCPUs names 9"),
        ("kubeReserved: {cpu: 9}", "come to 9 CPUs"),
        (STRICT + "reservedSystemCPUs: 0-7", "no CPU is left for the shared pool"),
        ("isolatedCPUs: 0-7", "no CPU is left for the shared pool"),
        ("reservedMemory: [{numaNode: 2, limits: {}}]", "nodes are 0-1"),
        ("reservedMemory: [{numaNode: 0, limits: {memory: 5Gi}}]", "5Gi of memory.*has 4Gi"),
        (
            "cpuManagerPolicyOptions: [align-by-socket]\ntopologyManagerPolicy: single-numa-node",
            "align-by-socket",
        ),
    ],
)
def test_what_stops_a_start_leaves_a_running_daemon_with_a_pool(node, text, message):
    config = node(text)
    with pytest.raises(UserError, match=message):
        read_rules(config)
    rules = read_rules(config, starting=False)
    pool = rules.machine.online - rules.isolated
    assert pool - rules.reserved if STRICT in text else pool


@pytest.mark.parametrize(
    ("content", "message"),
    [(None, "Set reservedSystemCPUs"), ("kubeReserved: {cpu: x}", "config.yaml: kubeReserved")],
)
def test_kubelets_file_must_be_usable_when_it_decides(node, content, message):
    with pytest.raises(UserError, match=message):
        read_rules(node("", {KUBELET: content}))


def test_a_node_that_has_not_joined_yet_is_not_taken_to_reserve_nothing(node):
    config = node("", {KUBELET: None, UNIT: "ExecStart=/bin/kubelet --config=/later.yaml"})
    with pytest.raises(UserError, match=r"no kubelet config at .*/later\.yaml"):
        read_rules(config)


def test_cgroup_v1_is_refused_with_the_fix(node):
    with pytest.raises(UserError, match="unified_cgroup_hierarchy=1"):
        require_cgroup_v2(node())
    require_cgroup_v2(node("", {"sys/fs/cgroup/cgroup.controllers": "cpuset"}))


@pytest.mark.parametrize(
    ("text", "kubelets", "blamed"),
    [
        pytest.param("reservedSystemCPUs: 8", "", "config.yaml", id="our own list"),
        pytest.param("", "reservedSystemCPUs: 8", KUBELET, id="kubelet's list"),
        pytest.param("", "kubeReserved: {cpu: 9}", KUBELET, id="kubelet's amount"),
        pytest.param("isolatedCPUs: 8", "", "config.yaml", id="a key that only we have"),
    ],
)
def test_a_setting_that_does_not_fit_names_its_file(node, tmp_path, text, kubelets, blamed):
    with pytest.raises(UserError) as caught:
        read_rules(node(text, {KUBELET: kubelets}))
    assert str(caught.value).startswith(f"{tmp_path / blamed}: ")


@pytest.mark.parametrize("setting", ["publishTopology: true", "evictRefusedAfter: 5m"])
def test_what_needs_the_api_is_refused_without_credentials(node, setting):
    with pytest.raises(UserError, match=f"{setting.partition(':')[0]} needs the Kubernetes API"):
        read_rules(node(setting))
    assert read_rules(node(f"{setting}\nkubeconfig: /kubelet.conf")).reserved
