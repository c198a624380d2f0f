"""What must hold of our own parsers on any input. `python -m tests.fuzz` searches with atheris."""

from contextlib import suppress
from io import BytesIO, TextIOWrapper
from pathlib import Path
from unittest.mock import patch

from google.protobuf.message import DecodeError

from nri_plugin.allocation.annotations import MAX_DELAY_S
from nri_plugin.allocation.cgroup_paths import container_cgroup, pod_cgroup, qos_cgroups, root_of
from nri_plugin.allocation.container_options import read_pod_options
from nri_plugin.allocation.workload import Phase
from nri_plugin.errors import UserError
from nri_plugin.manifests.reader import read_pods
from nri_plugin.nri import framing, messages
from nri_plugin.placement.quantity import parse_quantity
from nri_plugin.placement.request import Refusal
from nri_plugin.protos import nri_pb2
from nri_plugin.topology.cpuset import LIMIT, CpuSet
from tests.allocation.world import rules
from tests.trees import parse_config

RULES = rules()


def text(data):
    return data.decode(errors="ignore")


def frames(data):
    """However the bytes are cut, the same frames come out."""
    whole, parts = framing.Decoder(), framing.Decoder()
    with suppress(framing.FramingError):
        expected = whole.feed(data)
        assert [
            f for at in range(0, len(data), 3) for f in parts.feed(data[at : at + 3])
        ] == expected


def cpulist(data):
    try:
        cpus = CpuSet.parse(text(data))
    except ValueError:
        return
    assert cpus.mask < 1 << LIMIT
    assert CpuSet.parse(str(cpus)) == cpus


def quantity(data):
    with suppress(ValueError):
        assert abs(parse_quantity(text(data))) < 10**200


def annotation(data):
    name, _, value = text(data).partition("=")
    try:
        pod_options = read_pod_options({f"nri-cpuset/{name}": value}, "app", RULES)
    except Refusal as refusal:
        message = str(refusal)
    else:
        message = ""
        assert 0 <= (pod_options.notice_s or 0) <= MAX_DELAY_S
    assert message.isprintable()


def cgroup_paths(data):
    parent, _, own = text(data).partition("|")
    qos, pod = pod_cgroup(parent)
    if pod:
        for path in (pod, container_cgroup(pod, own, own), *qos_cgroups(root_of(qos, pod))):
            assert not {"..", "."} & set(path.split("/"))
            assert "\0" not in path
            assert not path.startswith("/")


def event(data):
    with suppress(DecodeError):
        message = nri_pb2.Event.FromString(data)
        pod = messages.pod_spec(message.pod)
        size = messages.container_spec(message.container, pod, Phase.CREATED).size
        assert min(messages.resize_request(message, pod.qos).applied_to(size)) >= 0


def config(data):
    with suppress(UserError):
        assert parse_config(data, Path("config.yaml")).reserved_amount >= 0


def manifest(data):
    with suppress(UserError), patch("sys.stdin", TextIOWrapper(BytesIO(data))):
        assert all(pod.need.millicpus >= 0 for pod in read_pods(["-"]))


_EVENT = nri_pb2.Event(
    pod={"linux": {"cgroup_parent": "/kubepods/poda"}},
    container={
        "annotations": {"io.kubernetes.container.restartCount": "1"},
        "linux": {
            "resources": {
                "cpu": {"shares": {"value": 262144}, "cpus": "1-2", "mems": "0"},
                "hugepage_limits": [{"page_size": "2MB", "limit": 1}],
            }
        },
    },
)

CORPUS = {
    frames: [framing.encode(1, 1, 1, b"abc") * 2, b"\0\0\0\1\xff\xff\xff\xff"],
    cpulist: [b"0-3,8", b"0-4294967295"],
    quantity: [b"1.5Gi", b"100m", b"1e999999999"],
    annotation: [
        b"exclusive.app=required",
        b"scale-down-delay=1m2.5s",
        b"cpu-options=idle-siblings=true,full-pcpus-only",
        b"topology-policy=none",
        b"near=eth0,\x1b",
    ],
    cgroup_paths: [
        b"/kubepods/burstable/poda|/kubepods/burstable/poda/id",
        b"kubepods-poda.slice|a:crio:id",
    ],
    config: [
        b"kubeReserved: &a {cpu: 1}\nsystemReserved: {<<: *a}\nmetricsAddress: '[::1]:1'",
        b"reservedMemory: [{numaNode: 0, limits: {hugepages-2Mi: 2Mi}}]",
        rb'{"runDir": "\ud83d\ude00", "isolatedCPUs": [1, "2-3"]}',
    ],
    manifest: [
        b"kind: Job\nmetadata: {name: a}\nspec: {parallelism: 2, template: {spec: {containers: "
        b"[{name: a, resources: {limits: {cpu: 1, hugepages-2Mi: 2Mi, a.io/b: 1}}}]}}}",
        b"kind: X\nmetadata: {name: a}\nspec: {replicas: 0x2, a: [{name: !!binary Yg==, size: 2, "
        b"workerTemplate: {spec: {containers: [{}]}}, podSpec: {containers: [{name: a}]}}]}",
        b'{"kind": "List", "items": [{}]} {"kind": "X"}',
        b"kind: PodList\nitems: [{metadata: {generateName: a}, status: {phase: Failed}}]",
    ],
    event: [_EVENT.SerializeToString()],
}
"""Where each search starts, and every input that has ever failed."""
