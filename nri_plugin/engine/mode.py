"""What the daemon is doing, and what makes it do something else."""

from __future__ import annotations

from enum import Enum, auto


class Mode(Enum):
    STARTING = auto()
    """The books are empty, until the runtime has listed its containers."""
    ACTIVE = auto()
    DISCONNECTED = auto()
    """The books are in force, but may lag the runtime."""
    STANDBY = auto()
    """kubelet's static policy is in charge, and we answer the runtime with no changes."""
    STANDBY_DISCONNECTED = auto()

    def after(self, trigger: Trigger) -> Mode:
        return _TRANSITIONS[trigger].get(self, self)

    @property
    def connected(self) -> bool:
        return self in (Mode.ACTIVE, Mode.STANDBY)

    @property
    def standby(self) -> bool:
        return self in (Mode.STANDBY, Mode.STANDBY_DISCONNECTED)

    @property
    def enforcing(self) -> bool:
        """Whether the books came from the runtime, and so are stored and enforced."""
        return self in (Mode.ACTIVE, Mode.DISCONNECTED)


class Trigger(Enum):
    SYNCHRONIZED = auto()
    CONNECTION_LOST = auto()
    STATIC_POLICY_ON = auto()
    STATIC_POLICY_OFF = auto()


_TRANSITIONS = {
    Trigger.SYNCHRONIZED: {
        Mode.STARTING: Mode.ACTIVE,
        Mode.DISCONNECTED: Mode.ACTIVE,
        Mode.STANDBY_DISCONNECTED: Mode.STANDBY,
    },
    Trigger.CONNECTION_LOST: {
        Mode.ACTIVE: Mode.DISCONNECTED,
        Mode.STANDBY: Mode.STANDBY_DISCONNECTED,
    },
    Trigger.STATIC_POLICY_ON: {
        Mode.STARTING: Mode.STANDBY_DISCONNECTED,
        Mode.DISCONNECTED: Mode.STANDBY_DISCONNECTED,
        Mode.ACTIVE: Mode.STANDBY,
    },
    Trigger.STATIC_POLICY_OFF: {
        Mode.STANDBY: Mode.STARTING,
        Mode.STANDBY_DISCONNECTED: Mode.STARTING,
    },
}
"""A mode that a trigger does not list stays as it is."""
