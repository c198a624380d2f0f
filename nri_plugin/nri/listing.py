"""Puts together a Synchronize that comes in parts."""

from __future__ import annotations

from nri_plugin.allocation.workload import ContainerSpec, PodSpec
from nri_plugin.nri import messages
from nri_plugin.protos import nri_pb2

MAX_BYTES = 1 << 30


class Listing:
    """The sandboxes and containers of the parts so far."""

    def __init__(self) -> None:
        self.sandboxes: dict[str, PodSpec] = {}
        self._containers: list[bytes] = []
        self.size = 0

    def add(self, payload: bytes) -> bool:
        """Add one part, and return whether it was the last."""
        self.size += len(payload)
        part = nri_pb2.SynchronizeRequest.FromString(payload)
        self.sandboxes |= {pod.id: messages.pod_spec(pod) for pod in part.pods}
        # A container can come before its pod, so it has to wait; but without what we never read.
        for container in part.containers:
            if container.state != nri_pb2.CONTAINER_STOPPED:
                container.hooks = b"any" if messages.is_hooked(container) else b""
                container.DiscardUnknownFields()
                del container.mounts[:]
                for key in set(container.annotations) - {messages.RESTARTS}:
                    del container.annotations[key]
                self._containers.append(container.SerializeToString())
        return not part.more

    def containers(self) -> list[ContainerSpec]:
        return [
            messages.container_spec(container, pod, messages.phase_of(container))
            for container in map(nri_pb2.Container.FromString, self._containers)
            if (pod := self.sandboxes.get(container.pod_sandbox_id))
        ]
