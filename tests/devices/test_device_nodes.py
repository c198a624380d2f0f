import pytest

from nri_plugin.allocation.workload import Device
from nri_plugin.devices.device_nodes import Devices, is_privileged
from tests.devices.device_tree import DeviceTree, places

GPU0, GPU1 = Device("c", 226, 0, "/dev/dri/card0"), Device("c", 226, 1, "/dev/dri/card1")
PARTITION = Device("b", 259, 1, "/dev/data")
NULL, KMSG = Device("c", 1, 3, "/dev/null"), Device("c", 1, 11, "/dev/kmsg")


@pytest.fixture
def tree(tmp_path):
    tree = DeviceTree(tmp_path / "host")
    tree.device_node("char/226:0", tree.pci("0000:01:00.0", 0) / "drm/card0")
    tree.device_node("char/226:1", tree.pci("0000:02:00.0", 1) / "drm/card1")
    tree.device_node("char/226:2", tree.pci("0000:03:00.0", -1) / "drm/card2")
    tree.device_node("block/259:1", tree.pci("0000:04:00.0", 1) / "nvme/nvme0/nvme0n1/nvme0n1p1")
    tree.device_node("char/1:3", tree.sys / "devices/virtual/mem/null")
    tree.device_node("char/240:0", tree.sys / "devices/virtual/vfio/12")
    tree.link(tree.sys / "kernel/iommu_groups/12/devices/0000:05:00.0", tree.pci("0000:05:00.0", 3))
    return tree


@pytest.mark.parametrize(
    ("devices", "expected"),
    [
        pytest.param([GPU1], {"/dev/dri/card1": "1"}, id="a node is where its PCI device is"),
        pytest.param([GPU0, GPU1], {"/dev/dri/card0 and 1 more": "0-1"}, id="a driver is one hint"),
        pytest.param(
            [GPU0, PARTITION], {"/dev/dri/card0": "0", "/dev/data": "1"}, id="two drivers are two"
        ),
        pytest.param([Device("c", 226, 2, "/dev/x")], {}, id="no affinity gives no hint"),
        pytest.param([NULL], {}, id="a virtual device gives no hint"),
        pytest.param([Device("c", 195, 0, "/dev/nvidia0")], {}, id="nor one that sysfs lacks"),
        pytest.param([Device("p", 0, 0, "/dev/fifo")], {}, id="nor a pipe"),
        pytest.param([Device("c", 240, 0, "/dev/nic")], {"/dev/nic": "3"}, id="VFIO by number"),
        pytest.param([Device("c", 9, 9, "/dev/vfio/12")], {"/dev/vfio/12": "3"}, id="VFIO by path"),
        pytest.param([Device("c", 10, 196, "/dev/vfio/vfio")], {}, id="VFIO's control device"),
    ],
)
def test_localities(tree, devices, expected):
    assert places(Devices(tree.config.host).localities(devices)) == expected


def test_a_list_of_every_device_says_nothing(tree):
    others = [Device("c", 226, 2, "/dev/dri/card2"), Device("c", 240, 0, "/dev/vfio/12"), NULL]
    assert Devices(tree.config.host).localities([GPU0, GPU1, PARTITION, *others]) == ()


def test_links_out_of_the_tree_are_not_believed(tree, tmp_path):
    tree.device_node("char/226:9", DeviceTree(tmp_path / "other").pci("0000:01:00.0", 1))
    assert Devices(tree.config.host).localities([Device("c", 226, 9, "/dev/x")]) == ()


@pytest.mark.parametrize(
    ("devices", "expected"),
    [
        pytest.param([NULL, KMSG, GPU0], True, id="a copy of the host's /dev"),
        pytest.param([KMSG, GPU0], False, id="the kernel log alone"),
        pytest.param([NULL, GPU0], False, id="null alone"),
    ],
)
def test_is_privileged(devices, expected):
    assert is_privileged(devices) is expected
