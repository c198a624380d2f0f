"""The annotations that change the host, judged by the kernel's own masks and counters."""

import json
import re
from collections import Counter

import pytest

from nri_plugin.allocation.annotations import OF_HOST
from nri_plugin.host.kernelfile import parse_mask
from tests.lab.guest import eventually
from tests.lab.node import ALL
from tests.lab.pods import IDLE, container, manifest
from tests.lab.processes import cpulist
from tests.lab.product import README_COMMANDS

pytestmark = [pytest.mark.lab, pytest.mark.every_suite]

WORKQUEUE = "/sys/devices/virtual/workqueue/cpumask"
DEFAULT = "/proc/irq/default_smp_affinity"
RPS = "/sys/class/net/eth0/queues/rx-0/rps_cpus"
LATENCY = "/sys/devices/system/cpu/cpu{}/power/pm_qos_resume_latency_us"
SETTINGS = f"{DEFAULT} /proc/irq/*/smp_affinity_list {WORKQUEUE}* {RPS} {LATENCY.format('*')}"
TRACING = "/sys/kernel/tracing"
DRIVER = "/sys/bus/pci/drivers/virtio-pci"
ASK_IRQBALANCE = """import glob, socket
with socket.socket(socket.AF_UNIX) as s:
    s.connect(*glob.glob("/run/irqbalance/*.sock")); s.send(b"setup"); print(s.recv(9999).decode())
"""
# Direct writes interrupt, and buffered ones are flushed by unbound work. ssh loads the NIC.
LOAD = (
    "while :; do dd if=/dev/zero of=/var/tmp/load bs=64k count=2 conv=fsync status=none;"
    " busybox ping -c1 -W1 10.0.2.2 >/dev/null; sleep 0.3; done"
)


def by_path(text):
    return dict(line.split(":", 1) for line in text.splitlines() if line.startswith("/"))


def settings(node):
    return by_path(node.sh(f"grep -s . {SETTINGS} || true"))


def mask(text):
    return set(parse_mask(text))


def allowed(found):
    """Each interrupt's CPUs, by its number."""
    lists = {path: text for path, text in found.items() if path.endswith("affinity_list")}
    return {int(path.split("/")[3]): cpulist(text) for path, text in lists.items()}


def read_only(node):
    paths = node.sh("ls -l /proc/irq/*/smp_affinity_list | grep ^-r--")
    return set(map(int, re.findall(r"/proc/irq/(\d+)/", paths)))


def assert_clear(found, cpus, managed):
    assert {n for n, own in allowed(found).items() if own & cpus} <= managed, (cpus, found)
    assert mask(found[DEFAULT]) == mask(found[WORKQUEUE]) == mask(found[RPS]) == ALL - cpus


def bans(node):
    reply = node.sh("python3 -IS", ASK_IRQBALANCE)
    return mask(reply.partition("BANNED")[2]), set(map(int, re.findall(r"IRQ (\d+)", reply)))


def conditions(node, pod):
    listed = json.loads(node.sh("nri-cpuset status --json"))["containers"]
    return [each for own in listed if own["pod"] == pod.name for each in own["conditions"]]


class Trace:
    """Records from now on the interrupts, and the work of unbound workers, on these CPUs."""

    def __init__(self, node, cpus):
        self._node, self._cpus, self._moving = node, cpus, set()
        self.note_moves()
        bits = sum(1 << cpu for cpu in cpus)
        node.sh(f"cd {TRACING}; echo {bits:x} >tracing_cpumask; echo >trace; echo 1 >tracing_on")

    def note_moves(self):
        """Without interrupt remapping, the kernel moves an interrupt only when it next fires."""
        found = allowed(by_path(self._node.sh("grep . /proc/irq/*/effective_affinity_list")))
        self._moving |= {number for number, cpus in found.items() if cpus & self._cpus}

    def seen(self):
        """The movable interrupts that have fired, but for that once, and the workers."""
        text, managed = self._node.sh(f"cat {TRACING}/trace"), read_only(self._node)
        counts = Counter(map(int, re.findall(r"irq_handler_entry: irq=(\d+)", text)))
        workers = set(re.findall(r"(kworker/u\S+) .*workqueue_execute_start", text))
        return set(counts - Counter(self._moving)) - managed, workers


@pytest.fixture
def busy_host(node):
    """With load, tracing, RPS on eth0, and a config that keeps irqbalance off CPU 15."""
    node.sh(f"mountpoint -q {TRACING} || mount -t tracefs none {TRACING}")
    events = "irq:irq_handler_entry workqueue:workqueue_execute_start"
    node.sh(f"cd {TRACING}; echo 128 >buffer_size_kb; echo {events} >set_event; echo ffff >{RPS}")
    node.undo.callback(node.sh, f"cd {TRACING}; echo >set_event; echo ffff >tracing_cpumask")
    node.undo.callback(node.sh, f"echo 0 >{RPS}")
    node.write("/etc/default/irqbalance", "IRQBALANCE_BANNED_CPULIST=15\n")
    node.sh(f"systemd-run --unit=lab-load sh -c '{LOAD}'")
    node.undo.callback(node.sh, "systemctl stop lab-load irqbalance; rm /var/tmp/load")
    node.configure(allowAnnotations=dict.fromkeys(OF_HOST, "default"))


@pytest.mark.every_form
@pytest.mark.usefixtures("busy_host")
def test_a_quiet_pod_is_left_alone_and_the_host_gets_everything_back(node):
    address = node.sh("basename $(realpath /sys/class/net/eth1/device/..)")
    node.sh(f"echo {address} >{DRIVER}/unbind; systemctl start irqbalance")
    node.undo.callback(node.sh, f"[ -e {DRIVER}/{address} ] || echo {address} >{DRIVER}/bind")
    before, managed = settings(node), read_only(node)
    eventually(lambda: bans(node) == ({15}, set()))
    everywhere = Trace(node, ALL)
    eventually(lambda: all(everywhere.seen()))  # So the trace would show both kinds.

    # Its first command reads the masks, which /proc/irq and /sys show to any container.
    app = container("app", 2, then=f"grep -s . {SETTINGS}; echo seen; {IDLE}")
    asks = {"quiet": "true", "max-wakeup-latency": "10us", "governor": "performance"}
    (pod,) = node.run(manifest("quiet", app=app, annotations=asks))
    first, seen = pod.first_cpus(), by_path(pod.logged("seen"))
    assert_clear(seen, first, managed)
    assert {cpu for cpu in ALL if seen[LATENCY.format(cpu)] == "10"} == first

    def stays_clear(trace, cpus):
        assert_clear(settings(node), cpus, read_only(node))
        eventually(lambda: bans(node) == (cpus | {15}, set()))
        assert trace.seen() == (set(), set())

    trace = Trace(node, first)
    grown = pod.resize(4)
    stays_clear(trace, grown)

    trace = Trace(node, grown)
    node.sh(f"systemctl restart irqbalance; echo {address} >{DRIVER}/bind")
    assert allowed(settings(node)).keys() > allowed(before).keys()
    eventually(lambda: assert_clear(settings(node), grown, read_only(node)))
    trace.note_moves()
    node.sh("ip link set eth1 up")
    stays_clear(trace, grown)

    trace = Trace(node, first)
    assert pod.resize(2) == first
    eventually(lambda: mask(settings(node)[RPS]) == ALL - first)
    stays_clear(trace, first)
    messages = [each["message"] for each in conditions(node, pod)]
    assert any("governor" in each and "no cpufreq driver" in each for each in messages), messages

    node.sh(f"kill -9 {node.service('MainPID')}")
    node.delete(pod)
    eventually(lambda: bans(node) == ({15}, set()))

    def is_as_before():
        # irqbalance has placed the interrupts since, as it would have without us.
        found = settings(node)
        assert all(found[path] == before[path] for path in before if "affinity_list" not in path)

    eventually(is_as_before)
    node.connected()


@pytest.mark.every_form
@pytest.mark.usefixtures("busy_host")
@pytest.mark.thorough
def test_own_interrupts_and_an_isolated_partition_end_with_an_exit_or_an_uninstall(node, form):
    before, managed = settings(node), read_only(node)
    own = set(map(int, node.sh("ls /sys/class/net/eth1/device/../msi_irqs").split()))
    asks = {"quiet": "true", "own-interrupts": "true", "near": "eth1", "load-balancing": "false"}
    forwarder = manifest("forwarder", 2, annotations=asks | {"max-wakeup-latency": "0"})
    (pod,) = node.run(forwarder)
    cpus, found = pod.first_cpus(), settings(node)
    assert own
    assert all(allowed(found)[number] == cpus for number in own), found
    assert_clear(found, cpus, managed | own)
    assert {found[LATENCY.format(cpu)] for cpu in cpus} == {"n/a"}
    assert node.sh(f"cat {pod.scope()}/cpuset.cpus.partition") == "isolated"
    eventually(lambda: {each["type"] for each in conditions(node, pod)} <= {"ManagedInterrupts"})

    node.delete(pod)
    eventually(lambda: settings(node) == before)
    if form != "service":
        return  # test_chart.py removes the chart.

    (pod,) = node.run(forwarder)
    node.sh("systemctl stop nri-cpuset")
    node.undo.callback(node.sh, README_COMMANDS[-1])
    node.delete(pod)
    assert settings(node) != before
    node.sh("nri-cpuset uninstall")
    assert settings(node) == before
    assert {each.cpus for each in node.processes() if "system.slice" in each.cgroup} == {ALL}
    assert node.sh("cat /sys/fs/cgroup/system.slice/cpu.weight") == "100"
    assert node.sh("find /run/systemd/system -name '*nri-cpuset*'") == ""
