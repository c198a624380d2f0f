import pytest

from nri_plugin.allocation.workload import Device
from nri_plugin.devices.device_nodes import MOST_DEVICES, Devices, is_privileged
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


def test_nvidias_gpus_are_found_by_their_minor_numbers(tree):
    tree.nvidia_gpu(1, "0000:3b:00.0", 1)
    tree.nvidia_gpu(0, "0000:af:00.0", 0)
    devices = [Device("c", 195, 255, "/dev/nvidiactl"), Device("c", 195, 1, "/dev/nvidia1")]
    assert places(Devices(tree.config.host).localities(devices)) == {"/dev/nvidia1": "1"}


def test_a_hint_is_inferred_and_counts_each_piece_of_hardware_once(tree):
    tree.device_node("char/226:128", tree.sys / "devices/pci0000:00/0000:01:00.0/drm/renderD128")
    tree.device_node("char/226:3", tree.pci("0000:06:00.0", 1) / "drm/card3")
    devices = [Device("c", 226, minor, f"/dev/{minor}") for minor in (0, 128, 1, 3)]
    (hint,) = Devices(tree.config.host).localities(devices)
    assert (str(hint.nodes), hint.counts, hint.inferred) == ("0-1", (1, 2), True)


def test_thousands_of_device_nodes_do_not_hide_a_real_one_or_lengthen_its_name(tree):
    unknown = [Device("b", 7, minor, f"/dev/{minor}") for minor in range(5 * MOST_DEVICES)]
    devices = [*unknown, *[GPU1._replace(path="/" + "x" * 4000)] * 5 * MOST_DEVICES]
    assert places(Devices(tree.config.host).localities(devices)) == {"/" + "x" * 99: "1"}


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
