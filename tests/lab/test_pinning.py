import pytest

from tests.lab.guest import eventually
from tests.lab.node import ALL, NUMA
from tests.lab.pods import IDLE, container, manifest, sidecar

pytestmark = pytest.mark.lab


@pytest.mark.every_suite
@pytest.mark.every_form
def test_cpus_are_exclusive_from_the_first_command_until_deletion(node):
    assert node.pool() == ALL
    (pod,) = node.run(manifest("db", 4, hostPID=True, initContainers=[sidecar("proxy", "200m")]))
    cpus, seen, proxy = pod.first_cpus(), pod.first_sight(), pod.id("proxy")

    assert len(cpus) == 4
    assert cpus <= NUMA[0] or cpus <= NUMA[1]
    assert cpus == {cpu ^ 1 for cpu in cpus}, "whole cores"
    for neighbour in node.neighbours():
        assert {each.cpus for each in seen if neighbour.owns(each)} == {ALL - cpus}
    assert {each.cpus for each in seen if proxy in each.cgroup} == {ALL - cpus}
    assert pod.throttled_when_busy() == 0

    def update_qos_cgroups():
        weight = "cat /sys/fs/cgroup/kubepods*/*burstable*/cpu.weight"
        before = node.sh(weight)
        (web,) = node.run(manifest("web", app=container("app", requests={"cpu": "2"})))
        assert node.sh(weight) != before
        assert web.first_cpus() == ALL - cpus

    for disturb in (
        "systemctl daemon-reload",
        update_qos_cgroups,
        "systemctl restart kubelet",
        "systemctl restart containerd",
        "systemctl restart nri-cpuset",
    ):
        repairs = node.metric("drift_repairs_total")
        node.sh(disturb) if isinstance(disturb, str) else disturb()
        for _ in ("at once", "when the plugin is back"):
            assert pod.cpus() == cpus, disturb
            assert node.intruders(pod) == [], disturb
            assert pod.cpus("proxy") == node.pool() == ALL - cpus, disturb
            assert pod.quotas() == ["max", "max"], disturb
            node.connected()
        assert node.metric("drift_repairs_total") <= repairs, f"{disturb} needed a repair"

    assert pod.status()["restartCount"] == 0
    node.delete(pod)
    eventually(lambda: node.pool() == ALL)


@pytest.mark.every_form
def test_with_pod_level_resources_only_own_cpus_are_exclusive_and_the_quota_stays(node):
    total = {"cpu": "4", "memory": "256Mi"}
    resources = {"requests": total, "limits": total}
    pair = [container("app", 2), container("second", 2)]
    with_sidecar, debugged = node.run(
        manifest("with-sidecar", 2, resources=resources, initContainers=[sidecar("proxy", None)]),
        manifest("debugged", resources=resources, containers=pair),
    )
    own = [with_sidecar.first_cpus(), debugged.first_cpus(), debugged.first_cpus("second")]
    pool = ALL.difference(*own)
    assert (list(map(len, own)), len(pool)) == ([2, 2, 2], 10)
    assert debugged.quotas() == ["max", "max"]

    for pod in (with_sidecar, debugged):
        debug = ["debug", pod.name, "--image=lab.test/busybox:1", "--container=debugger"]
        node.kubectl(*debug, "--profile=general", "--", "sh", "-c", IDLE)
    for pod in (with_sidecar, debugged):
        eventually(lambda pod=pod: "running" in pod.status("debugger")["state"])

    for disturb in ("true", "systemctl daemon-reload", "systemctl restart nri-cpuset"):
        node.sh(disturb)
        node.connected()
        assert [with_sidecar.cpus(), debugged.cpus(), debugged.cpus("second")] == own, disturb
        assert with_sidecar.cpus("proxy") == node.pool() == pool, disturb
        for pod in (with_sidecar, debugged):
            assert pod.cpus("debugger") == pool, disturb
            assert pod.quotas() == ["400000", "max"], disturb


@pytest.mark.every_suite
def test_a_device_from_a_hook_outlasts_other_pods(node):
    runtime_class = '{"apiVersion": "node.k8s.io/v1", "kind": "RuntimeClass", "handler": "hooked",'
    runtime_class += '"metadata": {"name": "hooked"}}'
    node.kubectl("create", "--validate=false", "--filename=-", text=runtime_class)
    node.undo.callback(node.kubectl, "delete", "runtimeclass", "hooked")
    hooked = node.run(
        manifest("hooked-shared", runtimeClassName="hooked"),
        manifest("hooked-fractional", "500m", runtimeClassName="hooked"),
        manifest("hooked-exclusive", 1, runtimeClassName="hooked"),
    )
    open_device = "true </dev/gadget"

    node.delete(*node.run(manifest("visitor", 4), manifest("other-visitor", "300m")))
    eventually(lambda: node.pool() == ALL - hooked[2].cpus())
    for pod in hooked:
        pod.exec(open_device)

    # The danger is real: any property set on the container's own scope takes the device away.
    node.sh(f"systemctl set-property --runtime cri-containerd-{hooked[0].id()}.scope CPUWeight=7")
    assert "not permitted" in hooked[0].exec(open_device, check=False).stderr


@pytest.mark.every_suite
@pytest.mark.every_form
def test_a_refusal_shows_in_kubectl_describe(node):
    node.configure(reservedSystemCPUs="0-3")
    (pod,) = node.create(manifest("large", 13))
    pod.refusal()
    described = node.kubectl("describe", "pod", "large").stdout
    assert "not enough cpus available to satisfy request: requested=13, available=12" in described
    assert node.pool() == ALL
