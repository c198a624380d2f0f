import os
import signal
import socket
from contextlib import suppress

import pytest

from nri_plugin.allocation.workload import Qos
from nri_plugin.simulation.manifest import make_pod
from tests.allocation.world import M16
from tests.daemon.support import wait_until, with_prelude
from tests.faults.run import KINDS, fault_run


def test_a_short_fault_run():
    counts = fault_run(events=6000, seed=1).counts
    assert [kind for kind in KINDS if not counts[kind]] == []


DIE_AT = """
import os, signal
from nri_plugin.{module} import {owner} as owner
original = owner.{method}
def dying(*arguments):
    armed = os.path.exists({flag!r})
    if not armed or {after}:
        result = original(*arguments)
    if armed:
        os.kill(os.getpid(), signal.SIGKILL)
    return result
owner.{method} = dying
"""


@pytest.mark.parametrize("step", ["creation", "release"])
@pytest.mark.parametrize(
    ("module", "owner", "method", "after"),
    [
        pytest.param("host.store", "Store", "save", False, id="before the commit"),
        pytest.param("host.store", "Store", "save", True, id="before the reply"),
        pytest.param("host.cgroups", "Cgroups", "write", True, id="amid the cgroups"),
    ],
)
def test_killed_at_each_point_it_shares_and_loses_no_cpu(
    make_node, step, module, owner, method, after
):
    node = make_node(start=False)
    flag = node.directory / "armed"
    with_prelude(
        node, DIE_AT.format(module=module, owner=owner, method=method, after=after, flag=str(flag))
    )
    others = [node.run(make_pod(qos.lower(), 0.5, qos)) for qos in list(Qos)[:3]]
    pod = node.add(make_pod("db", 4))
    if step == "release":
        pod.start()
    flag.touch()
    pod.start() if step == "creation" else pod.delete()
    assert node.daemon.wait() == -signal.SIGKILL
    flag.unlink()
    node.daemon.start()
    pool = M16.online - pod.cpus() if step == "creation" else M16.online
    assert len(pool) == (12 if step == "creation" else 16)
    assert all(other.cpus() == pool for other in others)


BUG = """
from nri_plugin.placement.placer import Placer
place = Placer.place
Placer.place = lambda self, asked, *rest: 1 / (asked.cpus - 3) and place(self, asked, *rest)
"""


def test_a_bug_in_one_request_refuses_that_container_alone(make_node):
    node = make_node(start=False)
    with_prelude(node, BUG)
    assert "internal error" in node.run(make_pod("cursed", 3)).refusals["app"]
    assert len(node.run(make_pod("fine", 2)).cpus()) == 2
    assert (len(node.shared_cpus()), node.port.sessions) == (14, 1)
    node.daemon.stop()
    assert "ZeroDivisionError" in node.daemon.log
    (node.directory / "log").unlink()  # This traceback is expected.


def test_a_hung_disk_and_idle_clients_delay_no_reply(make_node):
    node = make_node(start=False)
    node.state_dir.mkdir()
    os.mkfifo(node.state_dir / "history.db")
    node.daemon.start()
    os.mkfifo(polled := node.host.root / "var/lib/kubelet/cpu_manager_state")
    idlers = [socket.create_connection(("127.0.0.1", node.metrics_port)) for _ in range(100)]

    def daemon_is_stuck_reading():
        with suppress(OSError):  # Until it has a reader, a FIFO cannot be opened like this.
            idlers.append(os.fdopen(os.open(polled, os.O_WRONLY | os.O_NONBLOCK), "wb"))
            return True

    wait_until(daemon_is_stuck_reading)
    for _ in range(20):
        pod = node.run(make_pod("db", 2))
        assert len(pod.cpus()) == 2
        pod.delete()
    assert not node.port.drops
    assert node.daemon.stop() == 0
    for idler in idlers:
        idler.close()


CAPPED = "import resource; resource.setrlimit(resource.RLIMIT_DATA, (160 << 20, 160 << 20))"


def test_input_past_the_limits_is_refused_under_a_memory_cap(make_node):
    node = make_node(start=False)
    with_prelude(node, CAPPED)
    long = make_pod("long", 2, annotations={"nri-cpuset/near": "x" * 250_000})
    assert "longer than 1024" in node.run(long).refusals["app"]
    many = make_pod("many", 2, annotations={f"nri-cpuset/near.c{n}": "x" for n in range(10_000)})
    assert "more than 100" in node.run(many).refusals["app"]

    wide = node.run(make_pod("wide", 2))
    wide.containers["app"].spec.cpu.cpus = "0-4294967295"
    node.reconnect()
    assert wide.containers["app"].spec.cpu.cpus == str(wide.cpus())
    assert "too large" in node.cli("keep", "default/wide/app", "0-4294967295").stderr

    laughs = "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n},' * 9}]\n" for n in range(30))
    configs = {
        "values": f"a0: &a0 [x]\n{laughs}",
        "nest": "a: " + "[" * 100_000,
        "1 MiB": "#" * (2 << 20),
        "too large": "reservedSystemCPUs: 0-4294967295",
    }
    for limit, text in configs.items():
        node.config_path.write_text(text)
        node.daemon.signal(signal.SIGHUP)
        wait_until(lambda limit=limit: limit in node.daemon.log.rpartition("rejected")[2])
    assert len(node.run(make_pod("after", 2)).cpus()) == 2
    assert "MemoryError" not in node.daemon.log
