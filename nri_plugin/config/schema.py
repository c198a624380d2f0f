"""The daemon's settings."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from enum import StrEnum
from fractions import Fraction
from pathlib import Path
from typing import Any

from nri_plugin.config import values
from nri_plugin.config.paths import HostPaths
from nri_plugin.config.userfile import is_absent, read_bounded
from nri_plugin.config.yamlfile import OnRepeat, read_mapping
from nri_plugin.parsing import parse_duration
from nri_plugin.placement.policy import Policy, Scope, Strategy, TopologyPolicy
from nri_plugin.placement.resources import Booking
from nri_plugin.topology.cpuset import CpuSet

DEFAULT_PATH = Path("/etc/nri-cpuset/config.yaml")
MAX_BYTES = 1 << 20
SERVICE_ACCOUNT = "serviceAccount"
SERVICE_ACCOUNT_DIR = Path("/var/run/secrets/kubernetes.io/serviceaccount")


class HostIsolation(StrEnum):
    AUTO = "auto"
    SLICES = "slices"
    PARTITION = "partition"
    ISOLATED = "isolated"
    NONE = "none"

    @property
    def makes_partitions(self) -> bool:
        return self in (HostIsolation.PARTITION, HostIsolation.ISOLATED)


class WhileAway(StrEnum):
    CONFINE = "confine"
    WAIT = "wait"


@dataclass(frozen=True, slots=True)
class Config:
    """The value of every setting. A field's default is the setting's default.

    Paths are as this process opens them: `hostRoot` is already applied where it belongs.
    """

    reserved_cpus: CpuSet | None = None
    reserved_amount: Fraction = Fraction(0)
    """The CPUs of `kubeReserved` and `systemReserved` together."""
    isolated_cpus: CpuSet | None = None
    policy: Policy = field(default_factory=Policy)
    reserved_memory: Booking = field(default_factory=dict)
    host_isolation: HostIsolation = HostIsolation.AUTO
    while_away: WhileAway = WhileAway.CONFINE
    allowed_annotations: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    nri_socket: Path = Path("/var/run/nri/nri.sock")
    host_root: Path = Path("/")
    kubelet_root: Path = Path("/var/lib/kubelet")
    kubelet_config: Path = Path("/var/lib/kubelet/config.yaml")
    kubeconfig: Path | str | None = None
    """SERVICE_ACCOUNT, or a path without `hostRoot`: its links are followed anew at each use."""
    node_name: str = ""
    publish_topology: bool = False
    evict_refused_after: float = 0.0
    """In seconds, or 0 for never."""
    state_dir: Path = Path("/var/lib/nri-cpuset")
    run_dir: Path = Path("/run/nri-cpuset")
    metrics_address: tuple[str, int] | None = ("127.0.0.1", 9437)
    source: str = field(default="the config", compare=False)
    """The name by which errors refer to the config."""

    @property
    def reserves_cpus(self) -> bool:
        """Whether this config says which CPUs to reserve. If not, kubelet's settings do."""
        return bool(self.reserved_cpus or self.reserved_amount)

    @property
    def host(self) -> HostPaths:
        return HostPaths(self.host_root)


@dataclass(frozen=True, slots=True)
class Key:
    """One key of the config file. A new setting is an entry in KEYS and a field of Config."""

    read: Callable[[object], Any]
    """Turns what is written into the field's value, or raises ValueError."""
    field: str = ""
    """The field of Config that it sets, or `policy.` and one of Policy. Empty for no effect."""
    needs_restart: bool = False
    empty_counts: bool = False
    """Whether an empty value is read too. For other keys, one counts as absent."""
    note: str = ""
    """Its comment in the config that `install` writes."""
    example: object = None
    """The value that `install` writes as a comment, if it does not set the key."""


def _kubeconfig(value: object) -> Path | str:
    if values.text(value).casefold() == SERVICE_ACCOUNT.casefold():
        return SERVICE_ACCOUNT
    if not (path := values.path(value)).is_absolute():
        raise ValueError(f"expected an absolute path or {SERVICE_ACCOUNT}, not {str(path)[:80]!r}")
    return path


def _node_name(value: object) -> str:
    name = values.text(value).lower()
    if not re.fullmatch(r"[a-z0-9][a-z0-9.-]{0,252}", name):
        raise ValueError(f"expected a name that `kubectl get nodes` shows, not {name[:80]!r}")
    return name


def _eviction_delay(value: object) -> float:
    if (text := values.text(value)).casefold() in ("off", "false"):
        return 0.0
    if (seconds := parse_duration(text, "5m, or off")) < 1:
        raise ValueError(f"expected at least 1s, or off, not {text!r}")
    return seconds


_BY_AMOUNT = Key(
    values.reserved_cpu_amount,
    "reserved_amount",
    note="CPUs are reserved by amount, as in kubelet. Keep this the same.",
)

KEYS: Mapping[str, Key] = {
    "reservedSystemCPUs": Key(
        # kubelet, too, takes an empty list for none given.
        lambda value: values.cpus(value) or None,
        "reserved_cpus",
        note="Never given exclusively. Keep this the same as kubelet's.",
    ),
    "kubeReserved": _BY_AMOUNT,
    "systemReserved": _BY_AMOUNT,
    "isolatedCPUs": Key(values.cpus, "isolated_cpus"),
    "cpuManagerPolicyOptions": Key(
        values.cpu_options,
        "policy.options",
        note="kubelet's CPU options, and prefer-isolated-cpus and idle-siblings.",
        example={"full-pcpus-only": True},
    ),
    "topologyManagerPolicy": Key(
        values.member(TopologyPolicy),
        "policy.topology",
        note="none, best-effort, restricted or single-numa-node.",
        example="best-effort",
    ),
    "topologyManagerScope": Key(
        values.member(Scope), "policy.scope", note="container or pod.", example="container"
    ),
    "topologyManagerPolicyOptions": Key(
        values.prefers_closest, "policy.prefer_closest", note="kubelet's topology options."
    ),
    "memoryManagerPolicy": Key(
        lambda value: values.one_of(value, ("None", "Static")) == "Static",
        "policy.static_memory",
        note="Static also binds memory to the CPUs' NUMA nodes.",
        example="None",
    ),
    "reservedMemory": Key(
        values.reserved_memory,
        "reserved_memory",
        note="Memory of each NUMA node that is not for pods.",
    ),
    "placement": Key(
        values.member(Strategy),
        "policy.strategy",
        note="aligned gives the tightest fit; kubelet gives kubelet's cpusets.",
        example="aligned",
    ),
    "hostIsolation": Key(
        values.member(HostIsolation),
        "host_isolation",
        note="Keeps host daemons off exclusive CPUs: auto, slices, partition, isolated or none.",
        example="auto",
    ),
    "whileAway": Key(
        values.member(WhileAway),
        "while_away",
        note="For new Guaranteed pods while the daemon is away: confine (to the pool) or wait.",
        example="confine",
    ),
    "allowAnnotations": Key(
        values.allowed_annotations,
        "allowed_annotations",
        note="The namespaces that may use an annotation. Those such as quiet have none by default.",
        example={"cpu-options": ["*"]},
    ),
    "nriSocket": Key(values.path, "nri_socket", needs_restart=True),
    "hostRoot": Key(values.path, "host_root", needs_restart=True),
    "kubeletRoot": Key(
        values.path, "kubelet_root", needs_restart=True, note="kubelet's --root-dir."
    ),
    "kubeletConfig": Key(values.path, "kubelet_config"),
    "kubeconfig": Key(
        _kubeconfig,
        "kubeconfig",
        needs_restart=True,
        note="Credentials for the Kubernetes API, which tells us of whole pods.",
        example="/etc/kubernetes/kubelet.conf",
    ),
    "nodeName": Key(_node_name, "node_name", needs_restart=True),
    "publishTopology": Key(values.boolean, "publish_topology"),
    "evictRefusedAfter": Key(_eviction_delay, "evict_refused_after"),
    "stateDir": Key(values.path, "state_dir", needs_restart=True),
    "runDir": Key(values.path, "run_dir", needs_restart=True),
    "metricsAddress": Key(
        values.address,
        "metrics_address",
        needs_restart=True,
        empty_counts=True,
        note="Serves /metrics and /healthz. Empty turns them off.",
        example="127.0.0.1:9437",
    ),
    # These come along when kubelet's settings are pasted, and have no effect.
    "cpuManagerPolicy": Key(lambda value: values.one_of(value, ("static", "none"))),
    "cpuManagerReconcilePeriod": Key(values.text),
    "featureGates": Key(values.pairs),
    "apiVersion": Key(values.text),
    "kind": Key(values.text),
}
PATH_KEYS = tuple(name for name, key in KEYS.items() if key.read is values.path)


def load_config(path: Path | None) -> Config:
    """Read a file that must exist or, given None, the default one if there is one."""
    if path is None and is_absent(DEFAULT_PATH):
        return config_from({}, DEFAULT_PATH)
    path = path or DEFAULT_PATH
    return config_from(read_settings(path), path)


def read_settings(path: Path, on_repeat: OnRepeat | None = None) -> dict[str, Any]:
    """Read the keys of our config or of kubelet's, without judging them."""
    return read_mapping(read_bounded(path, MAX_BYTES), str(path), on_repeat)


def paths_from(content: Mapping[str, object], path: Path) -> Config:
    """Build a config from the path keys alone, so that a mistake in another key does not matter."""
    wanted = {key.casefold() for key in PATH_KEYS}
    return config_from({k: v for k, v in content.items() if k.casefold() in wanted}, path)


def config_from(content: Mapping[str, object], path: Path, host_root: Path = Path("/")) -> Config:
    """Build the config that a file's keys describe.

    `path` names the file in errors, and relative paths start beside it.
    """
    fields: dict[str, Any] = {}
    with values.in_file(path):
        for name, written in values.keyed(content.items(), KEYS).items():
            key = KEYS[name]
            # As in kubelet, "" is unset. But it is an empty list of CPUs, and no path at all.
            unset = written is None or (
                written == "" and key.read not in (values.cpus, values.path)
            )
            if unset and not key.empty_counts:
                continue
            with values.within(name):
                value = key.read(written)
            if key.field:
                # Two keys of one field add up.
                fields[key.field] = fields[key.field] + value if key.field in fields else value
    if os.environ.get("KUBERNETES_SERVICE_HOST") and not is_absent(SERVICE_ACCOUNT_DIR / "token"):
        fields.setdefault("kubeconfig", SERVICE_ACCOUNT)
    policy = {
        name.removeprefix("policy."): fields.pop(name)
        for name in list(fields)
        if name.startswith("policy.")
    }
    fields |= _paths({"host_root": host_root} | fields, path.absolute().parent)
    return Config(**fields, policy=Policy(**policy), source=str(path))


def _paths(given: Mapping[str, Any], directory: Path) -> dict[str, Path]:
    """Return each path field as this process opens it. `directory` is the config file's."""
    default, host = Config(), HostPaths(directory / given["host_root"])
    kubelet_root = Path("/", given.get("kubelet_root", default.kubelet_root))
    kubelet_config = kubelet_root / given.get("kubelet_config", default.kubelet_config.name)
    paths = {
        "host_root": host.root,
        "kubelet_root": host.ours(kubelet_root),
        "kubelet_config": host.ours(kubelet_config),
    }
    for name in (KEYS[key].field for key in PATH_KEYS if KEYS[key].field not in paths):
        paths[name] = (
            directory / given[name] if name in given else host.ours(getattr(default, name))
        )
    return paths


def with_fixed_keys(old: Config, new: Config) -> tuple[Config, list[str]]:
    """Return `new` with the keys that need a restart as in `old`, and those that differed."""
    differing = {
        name: key.field
        for name, key in KEYS.items()
        if key.needs_restart and getattr(old, key.field) != getattr(new, key.field)
    }
    kept = {field: getattr(old, field) for field in differing.values()}
    return replace(new, **kept), list(differing)
