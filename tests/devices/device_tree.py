"""A host tree with devices, linked as the kernel links them."""

import asyncio
import os
import tempfile
from contextlib import contextmanager
from pathlib import Path

from nri_plugin.config.schema import Config


class DeviceTree:
    def __init__(self, root):
        self.root, self.sys = root, root / "sys"
        self.config = Config(host_root=root, kubelet_root=root / "kubelet", run_dir=root / "run")

    def link(self, link, target):
        link.parent.mkdir(parents=True, exist_ok=True)
        target.mkdir(parents=True, exist_ok=True)
        link.symlink_to(os.path.relpath(target, link.parent))

    def pci(self, address, node):
        directory = self.sys / "devices/pci0000:00" / address
        self.link(self.sys / "bus/pci/devices" / address, directory)
        (directory / "numa_node").write_text(f"{node}\n")
        return directory

    def interface(self, name, hardware=None, lower=()):
        directory = (hardware or self.sys / "devices/virtual") / "net" / name
        self.link(self.sys / "class/net" / name, directory)
        if hardware:
            self.link(directory / "device", hardware)
        for each in lower:
            self.link(directory / f"lower_{each}", (self.sys / "class/net" / each).resolve())

    def nvidia_gpu(self, minor, address, node):
        self.pci(address, node)
        directory = self.root / "proc/driver/nvidia/gpus" / address
        directory.mkdir(parents=True)
        (directory / "information").write_text(
            f"Model: \t\t A100\nIRQ:   \t\t 205\nBus Location: \t {address}\n"
            f"Device Minor: \t {minor}\nGPU Excluded:\t No\n"
        )

    def device_node(self, number, directory):
        self.link(self.sys / "dev" / number, directory)


@contextmanager
def device_tree():
    # pytest's own directories have names too long for a socket.
    with tempfile.TemporaryDirectory() as root:
        yield DeviceTree(Path(root))


def places(localities):
    return {each.name: str(each.nodes) for each in localities}


async def until(condition):
    async with asyncio.timeout(20):
        while not condition():
            await asyncio.sleep(0.002)
