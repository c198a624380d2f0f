from nri_plugin.allocation.workload import ContainerSpec, PodSpec, Size
from nri_plugin.config.kubelet_files import DEVICE_MANAGER
from nri_plugin.devices.assignments import CHECKPOINT

POD = PodSpec("uid-1", "ns", "pod")
APP = ContainerSpec("id", "app", Size(2000))
LONG = 20


async def call(function, *arguments):
    function(*arguments)


def device_manager(tree, checkpoint=None):
    directory = tree.root / DEVICE_MANAGER
    directory.mkdir(parents=True, exist_ok=True)
    (directory / "kubelet.sock").touch()
    if checkpoint:
        (directory / CHECKPOINT).write_text(
            f'{{"Data":{{"PodDeviceEntries":[{{"PodUID":"{checkpoint}"}}]}}}}'
        )
