"""A device plugin whose devices exist only in name, for a real kubelet in the lab.

usage: python device_plugin.py lab.test/gpu=0:1,1:1 lab.test/nic=1:2

Each resource lists NODE:COUNT pairs; the node `none` gives devices without topology. A container
gets only a variable, such as LAB_TEST_GPU=node1-0, so nothing but kubelet knows of its devices.
It prints `registered RESOURCE` for each, and registers again when kubelet restarts.
"""

import argparse
import re
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

# The part of kubelet's v1beta1 API that is needed: (field, number, type), a list if repeated.
# Built here so that the guest needs no generated code.
MESSAGES = {
    "RegisterRequest": [("version", 1, str), ("endpoint", 2, str), ("resource_name", 3, str)],
    "NUMANode": [("ID", 1, int)],
    "TopologyInfo": [("nodes", 1, ["NUMANode"])],
    "Device": [("ID", 1, str), ("health", 2, str), ("topology", 3, "TopologyInfo")],
    "ListAndWatchResponse": [("devices", 1, ["Device"])],
    "ContainerAllocateRequest": [("devices_ids", 1, [str])],
    "AllocateRequest": [("container_requests", 1, ["ContainerAllocateRequest"])],
    "Variable": [("key", 1, str), ("value", 2, str)],
    "ContainerAllocateResponse": [("envs", 1, ["Variable"])],
    "AllocateResponse": [("container_responses", 1, ["ContainerAllocateResponse"])],
}


def message_classes(messages):
    file = descriptor_pb2.FileDescriptorProto(name="plugin.proto", syntax="proto3")
    for name, fields in messages.items():
        message = file.message_type.add(name=name)
        for field_name, number, kind in fields:
            field = message.field.add(name=field_name, number=number)
            if isinstance(kind, list):
                field.label, kind = field.LABEL_REPEATED, kind[0]
            if isinstance(kind, str):
                field.type, field.type_name = field.TYPE_MESSAGE, f".{kind}"
            else:
                field.type = field.TYPE_STRING if kind is str else field.TYPE_INT64
    return message_factory.GetMessages([file], descriptor_pool.DescriptorPool())


API = message_classes(MESSAGES)


def resource(text):
    name, _, counts = text.partition("=")
    devices = []
    for pair in counts.split(","):
        node, count = pair.split(":")
        topology = None if node == "none" else {"nodes": [{"ID": int(node)}]}
        devices += [
            {"ID": f"node{node}-{number}", "health": "Healthy", "topology": topology}
            for number in range(int(count))
        ]
    return name, devices


class Plugin:
    def __init__(self, directory, name, devices):
        self.name, self.devices = name, devices
        self.variable = re.sub(r"\W", "_", name).upper()
        self.socket = directory / f"{self.variable.lower()}.sock"
        self.kubelet = directory / "kubelet.sock"
        self.server = None
        self.registered = False

    def list_and_watch(self, _request, context):
        ended = threading.Event()
        context.add_callback(ended.set)
        yield API["ListAndWatchResponse"](devices=self.devices).SerializeToString()
        ended.wait()

    def allocate(self, request, _context):
        responses = [
            {"envs": [{"key": self.variable, "value": ",".join(container.devices_ids)}]}
            for container in API["AllocateRequest"].FromString(request).container_requests
        ]
        return API["AllocateResponse"](container_responses=responses).SerializeToString()

    def serve(self):
        if self.server:
            self.server.stop(None).wait()
        methods = {
            "GetDevicePluginOptions": grpc.unary_unary_rpc_method_handler(lambda *_: b""),
            "ListAndWatch": grpc.unary_stream_rpc_method_handler(self.list_and_watch),
            "Allocate": grpc.unary_unary_rpc_method_handler(self.allocate),
        }
        handler = grpc.method_handlers_generic_handler("v1beta1.DevicePlugin", methods)
        self.server = grpc.server(ThreadPoolExecutor(4), [handler])
        self.server.add_insecure_port(f"unix:{self.socket}")
        self.server.start()

    def register(self):
        request = API["RegisterRequest"](
            version="v1beta1", endpoint=self.socket.name, resource_name=self.name
        )
        options = [("grpc.default_authority", "localhost")]
        with grpc.insecure_channel(f"unix:{self.kubelet}", options) as channel:
            call = channel.unary_unary("/v1beta1.Registration/Register")
            call(request.SerializeToString(), timeout=30)

    def tend(self):
        if not self.socket.exists() or not self.server:  # A starting kubelet deletes the socket.
            self.serve()
            self.registered = False
        if not self.registered:
            try:
                self.register()
            except grpc.RpcError as error:
                print(f"cannot register {self.name} yet: {error.details()}", flush=True)
            else:
                self.registered = True
                print(f"registered {self.name}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("resources", nargs="+", type=resource, metavar="NAME=NODE:COUNT,...")
    parser.add_argument("--directory", type=Path, default="/var/lib/kubelet/device-plugins")
    arguments = parser.parse_args()
    plugins = [Plugin(arguments.directory, *each) for each in arguments.resources]
    while True:
        for plugin in plugins:
            plugin.tend()
        time.sleep(1)


if __name__ == "__main__":
    main()
