"""The extender with thousands of nodes. They are objects in a real API server, with no daemons."""

import json
import random
import re
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path
from statistics import median

from benchmarks.placement import SIZES
from benchmarks.results import Row, ratio
from benchmarks.rig import MACHINE, Options
from nri_plugin.engine.mode import Mode
from nri_plugin.errors import UserError
from nri_plugin.kube.topology_object import TOPOLOGIES, topology_object
from nri_plugin.scheduler.protocol import SCHEDULER_NAME
from nri_plugin.simulation.machine_file import load_machine
from nri_plugin.simulation.manifest import make_pod
from tests.allocation.world import World, rules
from tests.kube.cluster import pod_object, running_cluster
from tests.kube.scheduling import PODS, STOCK, StandInCluster, node_status, stand_in_cluster

NODES, MOST_NODES = 1000, 5000
_KINDS = 50
_TURNS = 2


@cache
def _used_node(seed: int) -> tuple[dict, dict]:
    """Return the topology and the Node's status for a machine that is 30 to 90% full, with gaps."""
    chance, machine = random.Random(seed), load_machine(MACHINE)
    world = World(rules(machine))
    while len(world.books.free) > 20:
        world.run(f"{chance.getrandbits(144):036x}", chance.choice(SIZES))
    free = chance.uniform(0.1, 0.7) * len(machine.cpus)
    while len(world.books.free) < free:
        world.delete(chance.choice(sorted(world.pods)))
    status = node_status(machine)
    status["allocatable"]["cpu"] = str(len(world.books.free))  # Its pods are not in the API.
    return topology_object(world.books, Mode.ACTIVE, "", ""), status


def add_paper_nodes(
    cluster: StandInCluster, numbers: range, *, only_topology: bool = False
) -> None:
    kinds = [_used_node(seed) for seed in range(min(_KINDS, numbers.stop))]

    def add(number: int) -> None:
        (topology, status), named = kinds[number % _KINDS], {"metadata": {"name": f"n{number}"}}
        cluster.cluster.call("POST", TOPOLOGIES, topology | named)
        if not only_topology:
            cluster.cluster.call("POST", "/api/v1/nodes", named | {"status": status})

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(add, numbers))


def seconds_for_each_pod(cluster: StandInCluster, scheduler: str, count: int) -> float:
    """Start a scheduler on a full queue, and time its bindings from the first tenth to the last."""
    chance, servers = random.Random(1), cluster.cluster
    for number in range(count):
        cluster.submit(make_pod(f"pod-{number}", chance.choice(SIZES)), scheduler)
    query = {"watch": "true", "fieldSelector": "spec.nodeName!=", "timeoutSeconds": 170}
    times: list[float] = []
    with servers.http.stream("GET", PODS, params=query) as response:
        program = cluster.start_scheduler(scheduler, wait=False)
        for line in response.iter_lines():
            times += [time.perf_counter()] * line.startswith('{"type":"ADDED"')
            if len(times) == count:
                break
    program.kill()
    if len(times) < count:
        raise UserError(f"only {len(times)} of {count} pods were bound:\n{program.log[-2000:]}")
    servers.call("DELETE", f"{PODS}?gracePeriodSeconds=0")
    return (times[-1] - times[count // 10]) / (count - 1 - count // 10)


def throughput(options: Options) -> Iterator[Row]:
    """Both schedulers in turn, each looking at all of 1,000 nodes of 384 CPUs for every pod."""
    with running_cluster() as servers, stand_in_cluster(servers) as cluster:
        add_paper_nodes(cluster, range(NODES))
        cluster.start_extender()
        times: dict[str, list[float]] = {STOCK: [], SCHEDULER_NAME: []}
        for scheduler in [STOCK, SCHEDULER_NAME] * _TURNS:
            times[scheduler].append(seconds_for_each_pod(cluster, scheduler, options.rounds))
        for turn, (stock, ours) in enumerate(zip(*times.values(), strict=True), 1):
            yield ratio(
                f"Time for each pod over the stock scheduler's, turn {turn}", ours, stock, 2
            )


def scale(options: Options) -> Iterator[Row]:
    """The extender's time and memory with 5,000 nodes over those with 1,000. Linear is 5x."""
    with running_cluster() as servers, stand_in_cluster(servers) as cluster:
        found, present = {}, 0
        for count in (1, NODES, MOST_NODES):
            add_paper_nodes(cluster, range(present, count), only_topology=True)
            present, found[count] = count, _measure(cluster, count, options.rounds // 5 + 1)
    (_, _, bare), few, many = found.values()
    yield ratio("CPU time for each pod, with all nodes as candidates", many[0], few[0], 7.5)
    yield ratio("CPU time for the first pod of a size", many[1], few[1], 7.5)
    detail = f"{many[2]:.0f} and {few[2]:.0f} MiB, less {bare:.0f} with one node"
    yield Row("Resident memory for the nodes", (many[2] - bare) / (few[2] - bare), "x", 7.5, detail)


def _measure(cluster: StandInCluster, nodes: int, pods: int) -> tuple[float, float, float]:
    """Return a new extender's seconds for a pod and for the first of a size, and its MiB."""
    cluster.start_extender()
    pid, chance = cluster.extender.process.pid, random.Random(1)
    names, usual, firsts = [f"n{number}" for number in range(nodes)], [], {}
    for number in range(pods):
        pod = pod_object(make_pod(f"pod-{number}", size := chance.choice(SIZES)), "")
        pod["metadata"]["uid"] = f"uid-{number}"
        body = json.dumps({"Pod": pod, "NodeNames": names})
        before = time.clock_gettime(clock := ~pid << 3 | 2)  # As clock_getcpuclockid(3).
        answer = cluster.web.post("/filter", content=body).json()
        spent = time.clock_gettime(clock) - before
        if nodes > 1 and len(answer["NodeNames"]) != 1:
            raise UserError(f"a pod was not placed: {answer!s:.500}")
        if size in firsts:
            usual.append(spent)
        firsts.setdefault(size, spent)
    kib = int(re.search(r"VmRSS:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1])
    cluster.extender.kill()
    return median(usual), median(firsts.values()), kib / 1024
