import re
from dataclasses import replace
from fractions import Fraction
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nri_plugin.config import schema, values, yamlfile
from nri_plugin.config.schema import KEYS, Config, HostIsolation, config_from, load_config
from nri_plugin.errors import UserError
from nri_plugin.placement.policy import CpuOption, Policy, Scope, Strategy, TopologyPolicy
from nri_plugin.placement.resources import Resources
from nri_plugin.topology.cpuset import EMPTY, LIMIT, CpuSet
from tests.trees import parse_config

FILE = Path("/etc/x/config.yaml")
DOCS = Path(__file__).parents[2] / "docs"
MANUAL = (DOCS / "configuration.md").read_text()
WHOLE_CORES = {"policy": Policy(options=frozenset({CpuOption.FULL_CORES}))}


def parse(text):
    return parse_config(text.encode(), FILE)


def test_kubelets_settings_can_be_pasted():
    assert parse("""
        apiVersion: kubelet.config.k8s.io/v1beta1
        kind: KubeletConfiguration
        featureGates: {CPUManagerPolicyAlphaOptions: true}
        cpuManagerPolicy: static
        cpuManagerReconcilePeriod: 5s
        cpuManagerPolicyOptions: {full-pcpus-only: "T", align-by-socket: "0"}
        kubeReserved: {cpu: 500m, memory: 1Gi}
        systemReserved: {cpu: 0.75, pid: "1000"}
        topologyManagerPolicy: restricted
        topologyManagerScope: pod
        topologyManagerPolicyOptions:
          prefer-closest-numa-nodes: "true"
          max-allowable-numa-nodes: "16"
        memoryManagerPolicy: Static
        reservedMemory:
        - numaNode: 1
          limits: {memory: 1Gi, hugepages-2048Ki: 4Mi}
    """) == Config(
        reserved_amount=Fraction(5, 4),
        policy=Policy(
            frozenset({CpuOption.FULL_CORES}),
            TopologyPolicy.RESTRICTED,
            Scope.POD,
            prefer_closest=True,
            static_memory=True,
        ),
        reserved_memory={1: Resources(memory=1 << 30, scalars={"hugepages-2Mi": 4 << 20})},
    )


@pytest.mark.parametrize(
    ("text", "changes"),
    [
        ("# nothing", {}),
        ("placement:", {}),
        ("evictRefusedAfter: off", {}),
        (
            "{kubeconfig: /k, evictRefusedAfter: 1m30s, publishTopology: true}",
            {"kubeconfig": Path("/k"), "evict_refused_after": 90, "publish_topology": True},
        ),
        ("memoryManagerPolicy: ''", {}),
        ("memoryManagerPolicy: None", {}),
        ("reservedSystemCPUs: ''", {}),
        ("reservedSystemCPUs: 0", {"reserved_cpus": CpuSet.of([0])}),
        ("reservedSystemCPUs: 010", {"reserved_cpus": CpuSet.of([10])}),
        ("reservedSystemCPUs: 0,16", {"reserved_cpus": CpuSet.of([0, 16])}),
        ("reservedSystemCPUs: '0, 16'", {"reserved_cpus": CpuSet.of([0, 16])}),
        ("reservedsystemcpus: [0, 2-3]", {"reserved_cpus": CpuSet.of([0, 2, 3])}),
        ("isolatedCPUs: ''", {"isolated_cpus": EMPTY}),
        ("cpuManagerPolicyOptions: {full-pcpus-only: yes}", WHOLE_CORES),
        ("cpuManagerPolicyOptions: [full-pcpus-only]", WHOLE_CORES),
        ("cpuManagerPolicyOptions: full-pcpus-only=True, idle-siblings=no", WHOLE_CORES),
        ('{"placement": " Kubelet "}', {"policy": Policy(strategy=Strategy.KUBELET)}),
        ("hostIsolation: none", {"host_isolation": HostIsolation.NONE}),
        ("metricsAddress: :9000", {"metrics_address": ("0.0.0.0", 9000)}),
        ("metricsAddress: localhost:0", {"metrics_address": ("localhost", 0)}),
        ("metricsAddress: '[::1]:9000'", {"metrics_address": ("::1", 9000)}),
        ("metricsAddress: ''", {"metrics_address": None}),
        ("metricsAddress:", {"metrics_address": None}),
        ("metricsAddress: off", {"metrics_address": None}),
        ("nriSocket: unix:///n.sock", {"nri_socket": Path("/n.sock")}),
        (
            "allowAnnotations: {nri-cpuset/Near: 'a, B-*', exclusive: [], cpu-options: [7, '*']}",
            {
                "allowed_annotations": {
                    "near": ("a", "b-*"),
                    "exclusive": (),
                    "cpu-options": ("7", "*"),
                }
            },
        ),
        ("stateDir: state", {"state_dir": Path("/etc/x/state")}),
        ("kubeletConfig: k.yaml", {"kubelet_config": Path("/var/lib/kubelet/k.yaml")}),
    ],
)
def test_forms(text, changes):
    assert parse(text) == replace(Config(), **changes)


def test_no_default_lies_outside_host_root():
    got = parse("hostRoot: /h")
    paths = [value for name in Config.__slots__ if isinstance(value := getattr(got, name), Path)]
    assert len(paths) == 6
    assert all(path.is_relative_to("/h") for path in paths)


def test_defaults_follow_the_hosts_links_inside_host_root(tmp_path):
    (tmp_path / "var").mkdir()
    (tmp_path / "var/run").symlink_to("/run")
    (tmp_path / "var/lib").symlink_to("/data")
    got = parse(f"hostRoot: {tmp_path}")
    assert got.nri_socket == tmp_path / "run/nri/nri.sock"
    assert got.kubelet_config == tmp_path / "data/kubelet/config.yaml"


def test_a_reload_keeps_the_keys_that_need_a_restart():
    old = parse("runDir: /a")
    new = parse("{runDir: /b, metricsAddress: off, placement: kubelet, kubeletConfig: /k}")
    assert schema.with_fixed_keys(old, new) == (
        parse("{runDir: /a, placement: kubelet, kubeletConfig: /k}"),
        ["runDir", "metricsAddress"],
    )


def test_every_field_has_a_key():
    fields = {*Config.__slots__, *(f"policy.{name}" for name in Policy.__annotations__)}
    assert {key.field for key in KEYS.values()} - {""} == fields - {"policy", "source"}


def test_host_root_prefixes_kubelets_paths_but_not_our_own():
    got = parse("{hostRoot: /h, kubeletRoot: /k, kubeletConfig: /../c, runDir: /r, nriSocket: /n}")
    assert (got.kubelet_root, got.kubelet_config) == (Path("/h/k"), Path("/h/c"))
    assert (got.run_dir, got.nri_socket) == (Path("/r"), Path("/n"))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("evictRefusedAfter: 300", "evictRefusedAfter: '300' is not a duration such as 5m"),
        ("evictRefusedAfter: 0s", "evictRefusedAfter: expected at least 1s, or off"),
        ("reservedCPUs: 0", "unknown key 'reservedCPUs'; did you mean 'reservedSystemCPUs'"),
        ("placement: alinged", "placement: unknown value 'alinged'; did you mean 'aligned'"),
        ("placement: [aligned]", "placement: expected one value, not a list"),
        ("placement: aligned\nPlacement: kubelet", "'placement' appears twice"),
        ("reservedSystemCPUs: 0-4294967295", "reservedSystemCPUs: 4294967295 is too large"),
        ("reservedSystemCPUs: 1:30", "'1:30' is not a number or a range"),
        ("reservedSystemCPUs: 0.5", "'0.5' is not a number or a range"),
        ("reservedSystemCPUs: true", "'true' is not a number or a range"),
        ("cpuManagerPolicyOptions: {full-cpus-only: true}", "did you mean 'full-pcpus-only'"),
        ("cpuManagerPolicyOptions: {idle-siblings: 2}", "idle-siblings: expected true or false"),
        ("cpuManagerPolicyOptions: {idle-siblings: }", "idle-siblings: the value is missing"),
        ("topologyManagerPolicyOptions: max-allowable-numa-nodes=x", "expected a whole number"),
        ("kubeReserved: {cpu: -1}", "kubeReserved: cpu: -1 is negative"),
        ("kubeReserved: {cpus: 1}", "did you mean 'cpu'"),
        ("reservedMemory: 1Gi", "reservedMemory: expected a list"),
        ("reservedMemory: [1Gi]", "reservedMemory: expected lines of `key: value`"),
        ("reservedMemory: [{numaNode: 0, limits: 1Gi}]", "limits of node 0: expected lines"),
        ("reservedMemory: [{numaNode: 0, limits: {1: 1}}]", "unknown resource '1'"),
        ("reservedMemory: [{numaNode: 0, limits: {hugepages-2M: 0}}]", "in binary units"),
        ("reservedMemory: [{limits: {}}]", "numaNode: the value is missing"),
        ("reservedMemory: [{numaNode: 0, limits: {memory: 1GB}}]", "unknown suffix 'GB'"),
        ("reservedMemory: [{numaNode: 0, limits: {memory: 512m}}]", "write Mi or M"),
        ("reservedMemory: [{numaNode: 0, limits: {}}, {numaNode: 0}]", "0 appears twice"),
        ("metricsAddress: 9437", "not an address such as"),
        ("metricsAddress: :65536", "a port up to 65535"),
        ("metricsAddress: ::1:9437", "not an address such as"),
        ("allowAnnotations: [near]", "allowAnnotations: expected annotations with their"),
        ("allowAnnotations: {neer: a}", "unknown annotation 'neer'; did you mean 'near'"),
        ("allowAnnotations: {near: }", "near: the value is missing; write []"),
        ("allowAnnotations: {near: team.*}", "near: 'team.*' is not a namespace"),
        ("allowAnnotations: {near: [%s]}" % ("a," * 1001), "more than 1000 namespaces"),
        ("runDir: ''", "runDir: expected a path"),
        ("runDir: ~/run", "runDir: expected a path"),
    ],
)
def test_errors_name_the_file_and_the_cause(text, message):
    with pytest.raises(UserError, match=f"^{FILE}: .*{re.escape(message)}"):
        parse(text)


def test_a_bare_star_gets_a_hint():
    with pytest.raises(UserError, match="in quotes"):
        parse("allowAnnotations:\n  near: [*]")


WORDS = st.sampled_from(["numaNode", "limits", "memory", "cpu", "hugepages-0", "idle-siblings"])
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=8) | WORDS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(WORDS, inner, max_size=3),
    max_leaves=6,
)


@given(st.sampled_from(list(KEYS)), VALUES)
def test_any_value_is_read_or_refused_by_its_key(key, value):
    try:
        result = config_from({key: value}, FILE)
    except UserError as error:
        result = str(error)
    assert isinstance(result, Config) or result.startswith(f"{FILE}: {key}: ")


def test_only_the_default_file_may_be_absent(tmp_path, monkeypatch):
    path = tmp_path / "config.yaml"
    monkeypatch.setattr(schema, "DEFAULT_PATH", path)
    assert load_config(None) == Config()
    with pytest.raises(UserError, match="No such file"):
        load_config(path)
    path.write_text("runDir: /r")
    assert load_config(None).run_dir == Path("/r")


def test_a_large_file_is_refused(tmp_path):
    (tmp_path / "big").write_text("#" * (schema.MAX_BYTES + 1))
    with pytest.raises(UserError, match="larger than the limit of 1 MiB"):
        load_config(tmp_path / "big")


def manual_rows(heading):
    section = MANUAL.split(f"## {heading}\n")[1].split("\n## ")[0]
    return [line.split("|")[1:3] for line in section.splitlines() if line.startswith("| `")]


def names(rows):
    return {name for first, _ in rows for name in re.findall("`(.+?)`", first)}


def test_the_manual_lists_every_key_and_option():
    assert names(manual_rows("Keys")) == set(KEYS)
    options = {*CpuOption, values.CLOSEST, values.NODE_LIMIT}
    assert options <= set(re.findall("`([a-z-]+)`", (DOCS / "placement.md").read_text()))


def test_the_manuals_defaults_are_the_real_ones():
    rows = [(key, value) for key, value in manual_rows("Keys") if value.startswith(" `")]
    assert len(rows) >= 12
    assert parse("\n".join(f"{k.strip(' `')}: {v.strip(' `')}" for k, v in rows)) == Config()


def test_the_manuals_example_and_limits_hold():
    assert parse(MANUAL.split("```yaml")[1].split("```")[0]).reserved_cpus == CpuSet.of([0, 16])
    limits = (f"{schema.MAX_BYTES >> 20} MiB", f"{yamlfile.MAX_DEPTH} levels", LIMIT - 1)
    for limit in (*limits, f"{yamlfile.MAX_VALUES:,}"):
        assert f"| {limit} |" in MANUAL


def test_in_a_pod_with_a_token_the_service_account_is_the_default(monkeypatch, tmp_path):
    monkeypatch.setattr(schema, "SERVICE_ACCOUNT_DIR", tmp_path)
    monkeypatch.setattr(schema, "DEFAULT_PATH", tmp_path / "absent.yaml")
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "127.0.0.1")
    assert load_config(None).kubeconfig is None

    (tmp_path / "token").touch()
    assert load_config(None).kubeconfig == "serviceAccount"
    assert config_from({"kubeconfig": "/own"}, FILE).kubeconfig == Path("/own")

    monkeypatch.delenv("KUBERNETES_SERVICE_HOST")
    assert load_config(None).kubeconfig is None
