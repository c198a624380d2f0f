"""A DRA driver's kubelet plugin whose devices exist only in name, for a real kubelet in the lab.

usage: python dra_plugin.py DRIVER POOL

It never reads the API: a claim gets the device of its own name. Once kubelet has accepted the
plugin, it creates the file `registered` in $RUNTIME_DIRECTORY.
"""

import os
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
from device_plugin import message_classes

# A map is a list of entries on the wire, and an empty message stands for every plain success.
API = message_classes(
    {
        "PluginInfo": [("type", 1, str), ("name", 2, str), ("supported_versions", 4, [str])],
        "RegistrationStatus": [("plugin_registered", 1, int), ("error", 2, str)],
        "Claim": [("uid", 2, str), ("name", 3, str)],
        "Request": [("claims", 1, ["Claim"])],
        "Device": [("pool_name", 2, str), ("device_name", 3, str)],
        "Result": [("devices", 1, ["Device"])],
        "Entry": [("key", 1, str), ("value", 2, "Result")],
        "Response": [("claims", 1, ["Entry"])],
    }
)


def main(driver, pool):
    def get_info(_request, _context):
        info = API["PluginInfo"](type="DRAPlugin", name=driver, supported_versions=["v1.DRAPlugin"])
        return info.SerializeToString()

    def note_status(request, _context):
        status = API["RegistrationStatus"].FromString(request)
        print(status, flush=True)
        if status.plugin_registered:
            Path(os.environ["RUNTIME_DIRECTORY"], "registered").touch()
        return b""

    def answer(request, result):
        claims = API["Request"].FromString(request).claims
        entries = [{"key": each.uid, "value": result(each)} for each in claims]
        return API["Response"](claims=entries).SerializeToString()

    def prepared(claim):
        return {"devices": [{"pool_name": pool, "device_name": claim.name}]}

    services = {
        "pluginregistration.Registration": {
            "GetInfo": get_info,
            "NotifyRegistrationStatus": note_status,
        },
        "k8s.io.kubelet.pkg.apis.dra.v1.DRAPlugin": {
            "NodePrepareResources": lambda request, _: answer(request, prepared),
            "NodeUnprepareResources": lambda request, _: answer(request, lambda _: {}),
        },
    }
    server = grpc.server(ThreadPoolExecutor(2))
    for service, methods in services.items():
        calls = {name: grpc.unary_unary_rpc_method_handler(each) for name, each in methods.items()}
        server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(service, calls)])
    server.add_insecure_port(f"unix:/var/lib/kubelet/plugins_registry/{driver}.sock")
    server.start()
    signal.signal(signal.SIGTERM, lambda *_: server.stop(None))  # That removes the socket.
    server.wait_for_termination()


if __name__ == "__main__":
    main(*sys.argv[1:])
