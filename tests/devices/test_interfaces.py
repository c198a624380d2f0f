import asyncio
import json
import shutil
import subprocess
import sys

import pytest

from nri_plugin.allocation.near import hints_among
from nri_plugin.devices.interfaces import Interfaces
from nri_plugin.placement.request import Reason
from tests.devices.device_tree import DeviceTree, places


@pytest.fixture
def locate(tmp_path):
    tree = DeviceTree(tmp_path)
    tree.interface("eth0", tree.pci("0000:3b:00.0", 0))
    tree.interface("eth1", tree.pci("0000:af:00.0", 1))
    tree.interface("eth2", tree.pci("0000:af:00.1", 1))
    tree.interface("eth3", tree.pci("0000:00:03.0", 2) / "virtio0")
    tree.interface("eth4", tree.pci("0000:00:04.0", -1))
    tree.interface("veth0")
    tree.interface("bond0", lower=["eth1", "eth2"])
    tree.interface("bond0.100", lower=["bond0"])
    tree.interface("br0", lower=["bond0.100", "eth0", "veth0"])
    (tree.sys / "class/net/bonding_masters").write_text("bond0\n")
    return lambda text: asyncio.run(Interfaces(tree.config.host).locate(text))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        pytest.param("eth1", {"eth1": "1"}, id="a physical port"),
        pytest.param(" eth0\n", {"eth0": "0"}, id="spaces are dropped"),
        pytest.param("eth3", {"eth3": "2"}, id="virtio is where its PCI parent is"),
        pytest.param("bond0.100", {"bond0.100": "1"}, id="a VLAN on a bond"),
        pytest.param("br0", {"br0": "0-1"}, id="a bridge is where all its ports are"),
        pytest.param("eth4", {}, id="no affinity gives no hint"),
        pytest.param("veth0", {}, id="no hardware gives no hint"),
        pytest.param("0000:af:00.1", {"0000:af:00.1": "1"}, id="a PCI address"),
        pytest.param("AF:00.1", {"0000:af:00.1": "1"}, id="short and in capitals"),
        pytest.param("00:04.0", {}, id="a PCI device without affinity"),
    ],
)
def test_locate(locate, text, expected):
    assert places(locate(text)) == expected


@pytest.mark.parametrize(
    ("name", "inferred", "counts"), [("bond0", False, (2,)), ("br0", True, (1, 2))]
)
def test_ports_are_counted_and_only_guide_if_they_lie_apart(locate, name, inferred, counts):
    assert [(each.inferred, each.counts) for each in locate(name)] == [(inferred, counts)]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        pytest.param("bnod0", "did you mean 'bond0'", id="a misspelt interface"),
        pytest.param("3b:00.1", "did you mean '0000:3b:00.0'", id="a misspelt address"),
        pytest.param("lo", "no such network interface", id="the real host is not consulted"),
        pytest.param("../net/eth0", "no such network interface", id="a path"),
        pytest.param("bonding_masters", "no such network interface", id="bonding's control file"),
        pytest.param("a\0\x1b", r"'a\x00\x1b'", id="control characters stay text"),
        pytest.param("x" * 200_000, "no such network interface", id="a huge name"),
    ],
)
def test_what_does_not_exist_is_refused(locate, text, message):
    refusal = locate(text).refusal()
    assert refusal.reason is Reason.ANNOTATION
    assert message in str(refusal)
    assert len(str(refusal)) < 500


def in_own_network(links, *command):
    """Runs Python in a network namespace that has these links, and a sysfs to match."""
    setup = ["mount -t sysfs none /sys", "ip link add v0 type veth peer name v1"]
    setup += [f"ip link {each}" for each in links]
    script = " && ".join(setup) + ' || exit 77; exec "$@"'
    unshare = ["unshare", "-rnm"]
    if not shutil.which("unshare") or subprocess.run([*unshare, "true"]).returncode:
        pytest.skip("cannot make a network namespace")
    result = subprocess.run(
        [*unshare, "sh", "-c", script, "-", sys.executable, *command],
        capture_output=True,
        text=True,
    )
    if result.returncode == 77:
        pytest.skip(f"cannot make these links: {result.stderr}")
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.mark.parametrize(
    ("links", "name", "bottom"),
    [
        pytest.param([], "v0", ["v0"], id="a veth's peer is not below it"),
        pytest.param(["property add dev v0 altname uplink"], "uplink", ["v0"], id="another name"),
        pytest.param(
            ["add br0 type bridge", "set v0 master br0", "add m0 link br0 type macvlan"],
            "m0",
            ["v0"],
            id="a macvlan on a bridge",
        ),
        pytest.param(
            [
                "add b0 type bond",
                "set v0 master b0",
                "set v1 master b0",
                "add b0.5 link b0 type vlan id 5",
            ],
            "b0.5",
            ["v0", "v1"],
            id="a VLAN on a bond",
        ),
    ],
)
def test_netlink_finds_the_bottom_links(links, name, bottom):
    assert json.loads(in_own_network(links, "-m", "nri_plugin.devices.netlink"))[name] == bottom


def test_a_real_node_knows_alternative_names_without_loading_pyroute2():
    program = """
import asyncio, sys
from nri_plugin.config.paths import HostPaths
from nri_plugin.devices.interfaces import Interfaces

async def main():
    interfaces = Interfaces(HostPaths())
    await interfaces.locate("v0")  # It has no hardware, so this waits for netlink.
    print(await interfaces.locate("uplink"), "pyroute2" in sys.modules)

asyncio.run(main())
"""
    assert in_own_network(["property add dev v0 altname uplink"], "-c", program) == "() False\n"


def test_names_that_do_not_exist_share_one_netlink_process():
    program = """
import asyncio, sys
from nri_plugin.config.paths import HostPaths
from nri_plugin.devices.interfaces import Interfaces

started = []
sys.addaudithook(lambda event, _: event == "subprocess.Popen" and started.append(event))

async def main():
    interfaces = Interfaces(HostPaths())
    for name in ("v0", "bad1", "v0", "bad2", "v1"):
        await interfaces.locate(name)

import nri_plugin.devices.interfaces as module
module._FRESH_SECONDS = 3600
asyncio.run(main())
print(len(started))
"""
    assert in_own_network([], "-c", program) == "1\n"


def test_a_survey_gives_from_afar_the_hints_that_the_node_finds(tree, run):
    tree.interface("eth0", tree.pci("0000:3b:00.0", 0))
    tree.interface("eth1", tree.pci("0000:af:00.0", 1))
    tree.pci("0000:af:00.1", 1)
    tree.interface("bond0", lower=["eth0", "eth1"])
    tree.interface("nowhere", tree.pci("0000:00:03.0", -1))
    tree.interface("veth0")
    interfaces = Interfaces(tree.config.host)
    ports = run(interfaces.survey())
    assert list(ports) == ["0000:3b", "0000:af", "bond0", "eth0", "eth1"]
    for name in ("eth1", "bond0", "af:00.0", "0000:AF:00.1", "nowhere", "veth0"):
        assert hints_among(ports, [name]) == run(interfaces.locate(name))
