"""Draw status.svg: `nri-cpuset status` on a simulated node with 384 CPUs, at 80 columns."""

import io
import re
from dataclasses import replace
from pathlib import Path

from rich.console import Console

from nri_plugin.allocation.workload import Qos
from nri_plugin.cli.drawing.status import overview
from nri_plugin.control.client import ask
from nri_plugin.simulation.manifest import make_pod
from nri_plugin.simulation.node import simulated_node

WIDTH = 80
PODS = {
    "data/postgres-0": 8,
    "data/kafka-0": 12,
    "net/upf-0": 16,
    "net/ingress": 3,
    "data/redis-0": 2,
    "ml/train": 96,
    "ml/serve-0": 24,
    "media/encode": 32,
    "ml/serve-1": 24,
    "ml/tune": 192,
}

with simulated_node("epyc-genoa-nps1-384", {"reservedSystemCPUs": "0,192"}) as node:
    pods = {}
    for key, cpus in PODS.items():
        namespace, name = key.split("/")
        pods[key] = node.run(replace(make_pod(name, cpus), namespace=namespace))
    for number in range(40):
        node.run(make_pod(f"web-{number}", 0.75, Qos.BURSTABLE))
    database = pods["data/postgres-0"]
    ask(node.run_dir, "keep", subject="data/postgres-0/app", cpus=str(database.cpus().lowest))
    status = ask(node.run_dir, "status", machine=True, shared=False)

console = Console(file=io.StringIO(), width=WIDTH, record=True, highlight=False, markup=False)
console.print(overview(status, WIDTH))
picture = console.export_svg(title="nri-cpuset status")
# Leave out the web fonts, so that showing it fetches nothing.
picture = re.sub(r"@font-face \{.*?\}\s*", "", picture, flags=re.DOTALL)
Path(__file__).with_name("status.svg").write_text(picture)
