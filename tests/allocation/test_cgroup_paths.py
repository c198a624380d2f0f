import pytest

from nri_plugin.allocation.cgroup_paths import container_cgroup, pod_cgroup, qos_cgroups, root_of
from nri_plugin.allocation.workload import Qos

BURSTABLE = "kubepods.slice/kubepods-burstable.slice/kubepods-burstable-poda_b.slice"
KIND = "kubelet.slice/kubelet-kubepods.slice/kubelet-kubepods-poda_b.slice"


@pytest.mark.parametrize(
    ("parent", "qos", "cgroup"),
    [
        pytest.param(f"/{BURSTABLE}", Qos.BURSTABLE, BURSTABLE, id="systemd"),
        pytest.param("kubepods-burstable-poda_b.slice", Qos.BURSTABLE, BURSTABLE, id="CRI-O"),
        pytest.param(f"/{KIND}", Qos.GUARANTEED, KIND, id="a custom root"),
        pytest.param("/kubepods/poda-b", Qos.GUARANTEED, "kubepods/poda-b", id="cgroupfs"),
        pytest.param("", Qos.NONE, "", id="no QoS cgroups"),
        pytest.param("/system.slice", Qos.NONE, "", id="not kubelet's"),
        pytest.param("/kubepods/system/burstable/poda", Qos.NONE, "", id="a partition of pods"),
        pytest.param("/../../kubepods/poda", Qos.NONE, "", id="a way out of the tree"),
    ],
)
def test_a_pods_class_and_cgroup(parent, qos, cgroup):
    assert pod_cgroup(parent) == (qos, cgroup)


@pytest.mark.parametrize(
    ("pod", "path", "cgroup"),
    [
        (KIND, "x.slice:cri-containerd:id", f"{KIND}/cri-containerd-id.scope"),
        (KIND, "x.slice:crio:id", f"{KIND}/crio-id.scope"),
        (KIND, "x.slice:a/../..:id", ""),
        ("kubepods/poda", "/kubepods/poda/crio-id", "kubepods/poda/crio-id"),
        ("kubepods/poda", "", "kubepods/poda/id"),
        ("kubepods/poda", "/kubepods/poda/..", ""),
    ],
)
def test_a_containers_cgroup_is_below_its_pods(pod, path, cgroup):
    assert container_cgroup(pod, path, "id") == cgroup


def test_the_qos_cgroups_lie_beside_guaranteed_pods():
    assert qos_cgroups(root_of(Qos.GUARANTEED, KIND))[1] == (
        "kubelet.slice/kubelet-kubepods.slice/kubelet-kubepods-besteffort.slice"
    )
    assert qos_cgroups(root_of(Qos.BURSTABLE, "kubepods/burstable/poda"))[0] == "kubepods/burstable"
