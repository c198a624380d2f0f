"""What both ends of the PodResources API share, short of gRPC itself."""

from __future__ import annotations

SOCKET = "pod-resources/kubelet.sock"
DRA_CHECKPOINT = "dra_manager_state"


class KubeletError(Exception):
    """A call that failed. `code` is the name of its gRPC status."""

    def __init__(self, code: str, details: str) -> None:
        super().__init__(f"{code}: {details}")
        self.code = code
        self.details = details
