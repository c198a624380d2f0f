import pytest

from nri_plugin.allocation.settings import Setting, Update
from nri_plugin.allocation.workload import Phase, Qos, Size
from nri_plugin.nri import messages
from nri_plugin.protos import nri_pb2
from nri_plugin.topology.cpuset import CpuSet
from tests.captures import CAPTURES, requests


def resources(shares=0, quota=0):
    return nri_pb2.LinuxResources(cpu={"shares": {"value": shares}, "quota": {"value": quota}})


@pytest.mark.parametrize("capture", CAPTURES, ids=lambda path: f"{path.parent.name}/{path.stem}")
def test_every_captured_request_decodes_to_its_digest(capture):
    for line in requests(capture):
        payload, digest = bytes.fromhex(line["hex"]), line["decoded"]
        if line["method"] == "Configure":
            assert nri_pb2.ConfigureRequest.FromString(payload).runtime_name == "containerd"
        elif line["method"] == "Synchronize":
            listed = nri_pb2.SynchronizeRequest.FromString(payload).containers
            assert [c.id for c in listed] == [c["id"] for c in digest.get("containers", [])]
        else:
            kind = nri_pb2.StateChangeEvent if line["method"] == "StateChange" else nri_pb2.Event
            event = kind.FromString(payload)
            pod = messages.pod_spec(event.pod)
            assert f"/{pod.cgroup}" == digest["pod"]["linux"]["cgroup_parent"]
            if told := digest.get("container"):
                spec = messages.container_spec(event.container, pod, Phase.CREATED)
                shares = told["linux"]["resources"]["cpu"]["shares"]
                assert max(spec.size.millicpus * 1024 // 1000, 2) == shares
                assert spec.cgroup == f"{pod.cgroup}/cri-containerd-{told['id']}.scope"


def test_shares_give_back_every_request_exactly():
    for millicpus in range(3, 20_000):
        assert messages.size_of(resources(millicpus * 1024 // 1000)).millicpus == millicpus


def test_above_256_cpus_the_quota_tells_the_size():
    assert messages.size_of(resources(262144, 30_000_000)).whole_cpus == 300


@pytest.mark.parametrize(
    ("update", "cpus"),
    [
        pytest.param(resources(4096, 400_000), 4, id="a resize"),
        pytest.param(resources(), 2, id="zero means unchanged"),
        pytest.param(resources(2, 600_000), 6, id="pod-level resources drop the shares"),
    ],
)
def test_the_size_after_an_update(update, cpus):
    asked = messages.resize_request(nri_pb2.Event(linux_resources=update), Qos.GUARANTEED)
    assert asked.applied_to(Size(2000)).whole_cpus == cpus


def test_only_the_resized_containers_own_update_may_fail_the_request():
    setting = Setting(CpuSet.parse("2-3"), quota=-1)
    reply = messages.updates_reply([Update("other", setting)], Update("own", setting))
    updates = nri_pb2.UpdatesResponse.FromString(reply).update
    assert [(u.container_id, u.ignore_failure) for u in updates] == [
        ("other", True),
        ("own", False),
    ]
    assert updates[1].linux.resources.cpu.quota.value == -1
