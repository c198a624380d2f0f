"""ResourceSlices, as a DRA driver publishes them."""

import msgspec

from nri_plugin.kube.resource_slices import DeviceId, read_slice

DRIVER = "gpu.example.com"
PCI, NUMA = "resource.kubernetes.io/pciBusID", "resource.kubernetes.io/numaNode"
_KINDS = {str: "string", int: "int", list: "ints"}


def device(name, driver=DRIVER, pool="pool"):
    return DeviceId(driver, pool, name)


def resource_slice(devices, name="slice", generation=1, driver=DRIVER, pool="pool", node="node"):
    """`devices` has the attributes of each device, by its name."""
    listed = [
        {"name": each, "attributes": {key: {_KINDS[type(it)]: it} for key, it in has.items()}}
        for each, has in devices.items()
    ]
    return {
        "apiVersion": "resource.k8s.io/v1",
        "kind": "ResourceSlice",
        "metadata": {"name": name},
        "spec": {
            "driver": driver,
            "nodeName": node,
            "pool": {"name": pool, "generation": generation, "resourceSliceCount": 1},
            "devices": listed,
        },
    }


def kept(devices, **details):
    return read_slice(msgspec.Raw(msgspec.json.encode(resource_slice(devices, **details))))


def publish(slices, devices, uid="slice", **details):
    slices.change(uid, kept(devices, **details))
