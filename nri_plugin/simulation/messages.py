"""Pods and containers as kubelet and containerd describe them to a plugin, at their real size."""

from __future__ import annotations

from collections.abc import Iterable

from nri_plugin.allocation.workload import Device, Qos
from nri_plugin.nri.annotations import encode_all
from nri_plugin.protos import nri_pb2 as nri
from nri_plugin.protos import nri_unread_pb2 as unread

_OOM_SCORES = {Qos.GUARANTEED: -997, Qos.BURSTABLE: 992, Qos.BEST_EFFORT: 1000}
_CRI = "io.kubernetes.cri"
_SANDBOXES = "containerd/io.containerd.grpc.v1.cri/sandboxes"
_KERNEL_MOUNTS = (
    ("/proc", "proc", "nosuid noexec nodev"),
    ("/dev", "tmpfs", "nosuid strictatime mode=755 size=65536k"),
    ("/dev/pts", "devpts", "nosuid noexec newinstance ptmxmode=0666 mode=0620 gid=5"),
    ("/dev/mqueue", "mqueue", "nosuid noexec nodev"),
    ("/sys", "sysfs", "nosuid noexec nodev ro"),
    ("/sys/fs/cgroup", "cgroup", "nosuid noexec nodev relatime ro"),
)
_ENVIRONMENT = (
    "PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin",
    "KUBERNETES_SERVICE_HOST=10.96.0.1",
    "KUBERNETES_SERVICE_PORT=443",
    "KUBERNETES_SERVICE_PORT_HTTPS=443",
    "KUBERNETES_PORT=tcp://10.96.0.1:443",
    "KUBERNETES_PORT_443_TCP=tcp://10.96.0.1:443",
    "KUBERNETES_PORT_443_TCP_PROTO=tcp",
    "KUBERNETES_PORT_443_TCP_PORT=443",
    "KUBERNETES_PORT_443_TCP_ADDR=10.96.0.1",
)


def overlay(spec: nri.LinuxResources, change: nri.LinuxResources) -> None:
    """Change `spec` as containerd does, for which zero and empty mean "leave it"."""
    for name in ("shares", "quota", "period"):
        if value := getattr(change.cpu, name).value:
            getattr(spec.cpu, name).value = value
    spec.cpu.cpus = change.cpu.cpus or spec.cpu.cpus
    spec.cpu.mems = change.cpu.mems or spec.cpu.mems
    if change.memory.limit.value:
        spec.memory.limit.value = change.memory.limit.value


def complete_sandbox(pod: nri.PodSandbox, cgroup: str, cgroups_path: str, pid: int) -> None:
    """Add to a sandbox, which has its names and sizes, what does not come from its manifest."""
    total, uid = pod.linux.pod_resources, pod.uid
    added = encode_all(
        {
            **_sandbox_annotations(pod),
            "kubernetes.io/config.source": "api",
            "kubernetes.io/config.seen": "2026-01-01T00:00:00.000000000Z",
            f"{_CRI}.container-type": "sandbox",
            f"{_CRI}.podsandbox.image-name": "example.com/pause:1",
            f"{_CRI}.sandbox-log-directory": f"/var/log/pods/{pod.namespace}_{pod.name}_{uid}",
            f"{_CRI}.sandbox-memory": str(total.memory.limit.value),
            f"{_CRI}.sandbox-cpu-shares": str(total.cpu.shares.value),
            f"{_CRI}.sandbox-cpu-quota": str(total.cpu.quota.value),
            f"{_CRI}.sandbox-cpu-period": str(total.cpu.period.value),
        }
    )
    pod.annotations.extend(added)
    pod.linux.cgroup_parent = f"/{cgroup}"
    pod.linux.cgroups_path = cgroups_path
    rest = unread.PodSandbox(labels=_labels(pod), pid=pid, ips=["10.88.0.2"])
    for kind in ("pid", "ipc", "uts", "mount"):
        rest.linux.namespaces.add(type=kind)
    rest.linux.namespaces.add(type="network", path=f"/var/run/netns/cni-{uid}")
    pod.MergeFromString(rest.SerializeToString())


def container_message(
    pod: nri.PodSandbox,
    qos: Qos,
    container_id: str,
    name: str,
    cgroups_path: str,
    restarts: int,
    devices: Iterable[Device],
) -> nri.Container:
    """Describe a container, except for its resources."""
    container = nri.Container(id=container_id, pod_sandbox_id=pod.id, name=name)
    container.annotations.update(
        {
            **_sandbox_annotations(pod),
            f"{_CRI}.container-name": name,
            f"{_CRI}.container-type": "container",
            f"{_CRI}.image-name": "example.com/app:1",
            "io.kubernetes.container.hash": container_id[:8],
            "io.kubernetes.container.restartCount": str(restarts),
            "io.kubernetes.container.terminationMessagePath": "/dev/termination-log",
            "io.kubernetes.container.terminationMessagePolicy": "File",
            "io.kubernetes.pod.terminationGracePeriod": "30",
        }
    )
    for destination, kind, options in _KERNEL_MOUNTS:
        container.mounts.add(
            destination=destination, type=kind, source=kind, options=options.split()
        )
    own = f"/var/lib/kubelet/pods/{pod.uid}"
    for destination, source in {
        "/etc/hosts": f"{own}/etc-hosts",
        "/dev/termination-log": f"{own}/containers/{name}/{container_id[:8]}",
        "/etc/hostname": f"/var/lib/{_SANDBOXES}/{pod.id}/hostname",
        "/etc/resolv.conf": f"/var/lib/{_SANDBOXES}/{pod.id}/resolv.conf",
        "/dev/shm": f"/run/{_SANDBOXES}/{pod.id}/shm",
        "/var/run/secrets/kubernetes.io/serviceaccount": (
            f"{own}/volumes/kubernetes.io~projected/kube-api-access-{pod.uid[:5]}"
        ),
    }.items():
        container.mounts.add(
            destination=destination, type="bind", source=source, options=["rbind", "rprivate", "rw"]
        )
    container.linux.cgroups_path = cgroups_path
    for kind, major, minor, path in devices:
        container.linux.devices.add(path=path, type=kind, major=major, minor=minor)
    rest = unread.Container(
        labels={**_labels(pod), "io.kubernetes.container.name": name},
        args=["sleep", "infinity"],
        env=[*_ENVIRONMENT, f"HOSTNAME={pod.name}"],
    )
    rest.linux.oom_score_adj.value = _OOM_SCORES[qos]
    for kind in ("pid", "ipc", "uts", "mount", "network", "cgroup"):
        rest.linux.namespaces.add(type=kind)
    container.MergeFromString(rest.SerializeToString())
    return container


def set_pid(container: nri.Container, pid: int) -> None:
    container.MergeFromString(unread.Container(pid=pid).SerializeToString())


def drop_kubelet_annotations(container: nri.Container) -> None:
    for key in [key for key in container.annotations if not key.startswith(_CRI)]:
        del container.annotations[key]


def _labels(pod: nri.PodSandbox) -> dict[str, str]:
    return {
        "io.kubernetes.pod.name": pod.name,
        "io.kubernetes.pod.namespace": pod.namespace,
        "io.kubernetes.pod.uid": pod.uid,
    }


def _sandbox_annotations(pod: nri.PodSandbox) -> dict[str, str]:
    return {
        f"{_CRI}.sandbox-id": pod.id,
        f"{_CRI}.sandbox-name": pod.name,
        f"{_CRI}.sandbox-namespace": pod.namespace,
        f"{_CRI}.sandbox-uid": pod.uid,
    }
