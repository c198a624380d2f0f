"""The unit's sandbox lets the tuners write their files, and little else of the kernel's."""

import re
from pathlib import Path

import pytest

from nri_plugin.setup.service_unit import template
from nri_plugin.simulation.kernel_settings import KernelSettings
from nri_plugin.topology.cpuset import EMPTY
from tests.allocation.world import M16


def is_writable(path):
    """As in systemd, the innermost entry decides."""
    entries = {
        Path(name.removeprefix("-")): kind == "Write"
        for kind, names in re.findall(r"(?m)^Read(Only|Write)Paths=(.*)", template())
        for name in names.split()
    }
    return next(entries[each] for each in (path, *path.parents) if each in entries)


def test_every_setting_can_be_written(tmp_path):
    host = KernelSettings(tmp_path, M16)
    host.add_nic("eth0", "0000:3b:00.0", [EMPTY])
    host.add_cpufreq([M16.online])
    real = ["/" / (tmp_path / name).resolve().relative_to(tmp_path) for name in host.snapshot()]
    real.append(Path("/sys/devices/virtual/net/bond0/queues/rx-0/rps_cpus"))
    assert [path for path in real if not is_writable(path)] == []


@pytest.mark.parametrize(
    "path",
    [
        "/proc/sys/kernel/core_pattern",
        "/proc/sysrq-trigger",
        "/sys/kernel/uevent_helper",
        "/sys/bus/pci/drivers/virtio-pci/unbind",
        "/sys/devices/system/memory/memory8/online",
        "/sys/devices/system/node/node0/hugepages/hugepages-2048kB/nr_hugepages",
        "/sys/devices/virtual/block/dm-0/queue/scheduler",
    ],
)
def test_other_settings_cannot(path):
    assert not is_writable(Path(path))
