"""A stand-in for kubelet's PodResources server, with its CPU and memory managers off."""

from __future__ import annotations

import json
import threading
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc

from nri_plugin.kube.grpc_socket import grpc_address, service
from nri_plugin.kube.podresources import DRA_CHECKPOINT, SOCKET
from nri_plugin.kube.resource_slices import DeviceId
from nri_plugin.protos import podresources_pb2 as api

DeviceNodes = Mapping[str, Sequence[int | None]]
"""By resource name, the NUMA node of each device, or None if its plugin names none."""


class StandInKubelet:
    """Serves from its own threads. Change its attributes at any time."""

    def __init__(self, root: Path, rate: float = 100, burst: int = 10) -> None:
        self.socket = root / SOCKET
        self.pods: list[api.PodResources] = []
        self.allocatable = api.AllocatableResourcesResponse()
        self.calls: Counter[str] = Counter()
        self.responsive = threading.Event()
        """Calls hang while this is clear."""
        self.responsive.set()
        self._dra_checkpoint = root / DRA_CHECKPOINT
        self._claimants: list[str] = []
        self._rate, self._burst = rate, burst
        self._tokens, self._refilled = float(burst), time.monotonic()
        self._lock = threading.Lock()
        self._server: grpc.Server | None = None

    def offer(self, devices: DeviceNodes) -> None:
        """Register device plugins."""
        self.allocatable.devices.extend(_entries(devices))

    def admit(self, namespace: str, name: str, containers: Mapping[str, DeviceNodes]) -> None:
        """List a pod. Leave its plain init containers out, as kubelet does."""
        listed = [
            api.ContainerResources(name=container, devices=_entries(devices))
            for container, devices in containers.items()
        ]
        self.pods.append(api.PodResources(namespace=namespace, name=name, containers=listed))

    def prepare(self, uid: str, claims: Mapping[str, Sequence[DeviceId]]) -> None:
        """Give DRA devices to the pod admitted last. kubelet does so before making its sandbox."""
        for container in self.pods[-1].containers:
            if devices := claims.get(container.name):
                claim = container.dynamic_resources.add()
                for driver, pool, name in devices:
                    claim.claim_resources.add(driver_name=driver, pool_name=pool, device_name=name)
        self._claimants.append(uid)
        data = json.dumps({"ClaimInfoStateList": [{"PodUIDs": {it: {}}} for it in self._claimants]})
        self._dra_checkpoint.write_text(json.dumps({"Data": data}))

    def remove(self, namespace: str, name: str) -> None:
        self.pods = [pod for pod in self.pods if (pod.namespace, pod.name) != (namespace, name)]

    def start(self) -> None:
        self.socket.parent.mkdir(parents=True, exist_ok=True)
        self._server = grpc.server(ThreadPoolExecutor(32), [service(self._answer)])
        self._server.add_insecure_port(grpc_address(self.socket))
        self._server.start()

    def stop(self) -> None:
        self.responsive.set()
        if self._server:
            self._server.stop(None).wait()

    def __enter__(self) -> StandInKubelet:
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def _within_limit(self, method: str) -> bool:
        with self._lock:
            self.calls[method] += 1
            now = time.monotonic()
            self._tokens = min(self._burst, self._tokens + (now - self._refilled) * self._rate)
            self._refilled = now
            allowed = self._tokens >= 1
            self._tokens -= allowed
            return allowed

    def _answer(self, method: str, request: bytes, context: grpc.ServicerContext) -> bytes:
        if not self._within_limit(method):
            context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, "rejected by rate limit")
        self.responsive.wait()
        if method == "List":
            return api.ListPodResourcesResponse(pod_resources=self.pods).SerializeToString()
        if method == "GetAllocatableResources":
            return self.allocatable.SerializeToString()
        wanted = api.GetPodResourcesRequest.FromString(request)
        namespace, name = wanted.pod_namespace, wanted.pod_name
        found = [pod for pod in self.pods if (pod.namespace, pod.name) == (namespace, name)]
        if not found:
            context.abort(grpc.StatusCode.UNKNOWN, f"pod {name} in namespace {namespace} not found")
        return api.GetPodResourcesResponse(pod_resources=found[-1]).SerializeToString()


def _entries(devices: DeviceNodes) -> list[api.ContainerDevices]:
    return [
        api.ContainerDevices(
            resource_name=resource,
            device_ids=[f"device-{number}"],
            topology=None if node is None else api.TopologyInfo(nodes=[api.NUMANode(ID=node)]),
        )
        for resource, nodes in devices.items()
        for number, node in enumerate(nodes)
    ]
