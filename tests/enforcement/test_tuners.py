"""The tuners, a pass at a time, on a made-up host of two NUMA nodes: CPUs 0-3 and 4-7."""

import errno
import random
import tempfile
from pathlib import Path

import pytest

from nri_plugin.allocation.annotations import PodOptions
from nri_plugin.allocation.tuning import HostTargets, Tuned
from nri_plugin.config.schema import Config
from nri_plugin.enforcement.tuners import Tuners, bans, tuner
from nri_plugin.placement.policy import Policy
from nri_plugin.simulation.irqbalance import StandInIrqbalance
from nri_plugin.simulation.kernel_settings import KernelSettings
from nri_plugin.topology.cpuset import EMPTY, CpuSet
from nri_plugin.topology.machine import Cpu, Machine, NumaNode

cpus = CpuSet.parse
DEFAULT, WORKQUEUE = "proc/irq/default_smp_affinity", "sys/devices/virtual/workqueue/cpumask"
NIC = "0000:3b:00.0"


def tuned(cpulist, name="app", devices=(), **options):
    return Tuned(name, cpus(cpulist), cpus(cpulist), PodOptions(Policy(), **options), devices)


def quiet(cpulist, name="app"):
    return tuned(cpulist, name, quiet=True)


class Host(KernelSettings):
    def __init__(self, root, count):
        nodes = [NumaNode(n, 1 << 30, {0: 10 + 10 * n, 1: 20 - 10 * n}) for n in range(2)]
        halves = (Cpu(n, n, *[n // (count // 2)] * 3) for n in range(count))
        self.root, self.machine = root, Machine("test", halves, nodes)
        super().__init__(root, self.machine)
        self.crash()

    def crash(self):
        self.tuners = Tuners(Config(host_root=self.root, run_dir=self.root / "state"))

    def tune(self, *containers):
        """Run a pass, and return the reasons for what is unmet, by container."""
        quiet = CpuSet.union(each.cpus for each in containers if each.options.quiet)
        spare = self.machine.online - CpuSet.union(each.cpus for each in containers)
        self.report = self.tuners.run(HostTargets(self.machine, containers, quiet, spare))
        return {key: unmet.why for key, unmet in self.report.unmet}


@pytest.fixture
def make_host(caplog):
    # pytest's own directories have names too long for a socket.
    with tempfile.TemporaryDirectory() as root:
        yield lambda count=8: Host(Path(root), count)
    assert not [each for each in caplog.get_records("call") if each.exc_info]


@pytest.fixture
def host(make_host):
    return make_host()


def refuse(monkeypatch, ending, code):
    real = tuner.write_text

    def write(path, value):
        if path.endswith(ending):
            raise OSError(code, errno.errorcode[code])
        real(path, value)

    monkeypatch.setattr(tuner, "write_text", write)


@pytest.mark.parametrize(
    ("before", "node", "during"),
    [
        pytest.param("0-7", -1, "0-3,6-7", id="it keeps its other CPUs"),
        pytest.param("1", -1, "1", id="one that is elsewhere stays"),
        pytest.param("4", 1, "6-7", id="with none left it goes to its node"),
        pytest.param("4-5", -1, "0-3,6-7", id="or else to any spare CPU"),
        pytest.param("4,9", 1, "6-7", id="an offline CPU does not count"),
    ],
)
def test_where_an_interrupt_goes(host, before, node, during):
    number = host.add_interrupt("nic", cpus(before), node=node)
    assert host.tune(quiet("4-5")) == {}
    assert host.allowed(number) == cpus(during)
    host.tune()
    assert host.allowed(number) == cpus(before)


@pytest.mark.parametrize(
    ("written", "during", "after", "drift"),
    [
        pytest.param("1", "1", "1", False, id="a value that is no longer ours is left"),
        pytest.param("3-4", "3", "3-4", True, id="one that we only trim is the new original"),
        pytest.param("4", "0-3,6-7", "0-7", True, id="one that we overrule is mere drift"),
    ],
)
def test_what_comes_of_anothers_write(host, written, during, after, drift):
    number = host.add_interrupt("nic")
    host.tune(quiet("4-5"))
    host.allow(number, cpus(written))
    host.tune(quiet("4-5"))
    assert (host.allowed(number), bool(host.report.drifts)) == (cpus(during), drift)
    host.tune()
    assert host.allowed(number) == cpus(after)


def test_a_new_interrupt_that_its_driver_has_placed_is_moved_and_is_no_drift(host):
    host.tune(quiet("4-5"))
    number = host.add_interrupt("hinted", cpus("3-4"))
    host.tune(quiet("4-5"))
    assert (host.allowed(number), host.report.drifts) == (cpus("3"), [])


def test_a_governor_that_is_changed_just_before_the_exit_is_left(host):
    host.add_cpufreq([cpus("4")])
    host.tune(tuned("4", governor="performance"))
    host.write("sys/devices/system/cpu/cpu4/cpufreq/scaling_governor", "powersave")
    host.tune()
    assert host.governor(4) == "powersave"


@pytest.mark.parametrize("seen_meanwhile", [False, True])
def test_an_interrupt_born_under_our_default_is_widened_and_a_look_alike_is_not(
    host, seen_meanwhile
):
    alike = host.add_interrupt("theirs", cpus("0-3,6-7"))
    host.tune(quiet("4-5"))
    anywhere, local = host.add_interrupt("a"), host.add_interrupt("b", node=1)
    assert not host.fires_on() & cpus("4-5")
    host.crash()
    if seen_meanwhile:
        host.tune(quiet("4-5"), quiet("6", "other"))
    host.tune()
    assert [str(host.allowed(n)) for n in (alike, anywhere, local)] == ["0-3,6-7", "0-7", "4-7"]


@pytest.mark.parametrize(
    ("before", "during"),
    [
        pytest.param("ff,ffffffff", "fb,fffffffd", id="a short first word"),
        pytest.param("7", "5", id="a mask shorter than the machine"),
        pytest.param("4,3", "0,00000001", id="words without padding"),
    ],
)
def test_masks_of_any_length(make_host, before, during):
    host = make_host(40)
    host.write(DEFAULT, before)
    host.tune(quiet("1,34"))
    assert tuner.read_text(str(host.root / DEFAULT)).lstrip("0,") == during.lstrip("0,")
    host.tune()
    assert host.read(DEFAULT) == before


def test_rps_is_trimmed_and_never_switched_on(host):
    masks = [cpus("2-5"), cpus("4"), EMPTY]
    host.add_nic("eth0", NIC, masks)
    host.tune(quiet("4-5"))
    assert [host.rps("eth0", queue) for queue in range(3)] == [cpus("2-3"), EMPTY, EMPTY]
    host.tune()
    assert [host.rps("eth0", queue) for queue in range(3)] == masks


@pytest.mark.parametrize("partition_first", [False, True])
@pytest.mark.parametrize("isolated_cpus", ["", "7"], ids=["plain", "isolatedCPUs in the config"])
def test_no_write_lets_unbound_work_into_an_isolated_partition(
    host, partition_first, isolated_cpus
):
    before, was = host.snapshot(), host.machine
    host.machine = Machine("test", was.cpus.values(), was.numa.values(), cpus(isolated_cpus))
    if not partition_first:
        host.tune(quiet("4"))
    host.isolate(cpus("7"))
    host.tune(quiet("4-5"))
    assert host.unbound_cpus() == cpus("0-3,6")
    host.tune()
    assert host.unbound_cpus() == cpus("0-6")
    host.isolate(EMPTY)
    host.tune()
    assert host.snapshot() == before


def test_cpus_isolated_at_boot_are_no_partition_to_wait_for(host):
    host.write("sys/devices/system/cpu/isolated", "7")
    host.write(f"{WORKQUEUE}_isolated", host.mask(cpus("7")))
    host.crash()
    before = host.snapshot()
    host.tune(quiet("4"))
    host.tune()
    assert host.snapshot() == before


@pytest.mark.parametrize(
    ("before", "limit", "during"),
    [
        pytest.param("0", 10, "10", id="the kernel's 0 is no limit"),
        pytest.param("0", 0, "n/a", id="ours allows none"),
        pytest.param("50", 10, "10", id="a looser limit is tightened"),
        pytest.param("5", 10, "5", id="a stricter one stands"),
        pytest.param("n/a", 10, "n/a", id="and so does the strictest"),
    ],
)
def test_wakeup_latency(host, before, limit, during):
    host.write("sys/devices/system/cpu/cpu4/power/pm_qos_resume_latency_us", before)
    host.tune(tuned("4-5", max_wakeup_us=limit)._replace(active=cpus("4")))
    assert (host.latency(4), host.latency(5)) == (during, "0")
    host.tune()
    assert host.latency(4) == before


def test_a_governor_is_set_only_where_no_other_cpu_shares_the_policy(host):
    host.add_cpufreq([cpus("2-3"), cpus("4-5")])
    unmet = host.tune(tuned("2-4", governor="performance"), tuned("7", "vm", governor="powersave"))
    assert [host.governor(cpu) for cpu in (3, 4)] == ["performance", "schedutil"]
    assert unmet == {
        "app": "CPUs 4 share their frequency with CPUs of others",
        "vm": "CPUs 7 have no cpufreq driver",
    }


@pytest.mark.parametrize(
    ("code", "why"),
    [
        (errno.EIO, "only the kernel can move the managed interrupts 24 (nic)"),
        (errno.ENOSPC, "cannot set interrupt 24 (nic) (ENOSPC)"),
        (errno.EBUSY, "cannot set interrupt 24 (nic) (EBUSY)"),
    ],
)
def test_a_refused_interrupt_is_named_and_tried_again(host, monkeypatch, code, why):
    refused, other = (host.add_interrupt("nic", cpus("4")) for _ in range(2))
    containers = quiet("4"), quiet("6", "unharmed")
    with monkeypatch.context() as patch:
        refuse(patch, f"{refused}/smp_affinity_list", code)
        assert host.tune(*containers) == {"app": why}
    assert 4 not in host.allowed(other)
    assert host.tune(*containers) == {}
    assert 4 not in host.allowed(refused)


def test_what_cannot_be_put_back_is_said_and_kept_for_later(host, monkeypatch):
    before = host.snapshot()
    host.tune(quiet("4"))
    with monkeypatch.context() as patch:
        refuse(patch, "cpumask", errno.EROFS)
        host.tune()
    assert f"could not put back /{WORKQUEUE} (EROFS)" in host.report.stuck
    host.tune()
    assert host.snapshot() == before


def test_nothing_is_changed_whose_original_cannot_be_saved(host):
    before = host.snapshot()
    (host.root / "state").touch()
    assert "original cannot be saved" in host.tune(quiet("4"))["app"]
    assert host.snapshot() == before


def test_containers_that_share_a_device_share_its_interrupts(host):
    (number,) = host.add_nic("eth0", NIC, [EMPTY])
    fixed = host.add_interrupt("eth0-ctl", cpus("0"), managed=True, device=NIC)
    one, other = (tuned(n, n, (NIC,), own_interrupts=True, quiet=True) for n in "46")
    assert host.tune(one, other).keys() == {"4", "6"}
    assert (host.allowed(number), host.allowed(fixed)) == (cpus("4,6"), cpus("0"))


def test_a_ban_that_irqbalance_still_shows_is_not_taken_for_the_operators(host):
    with StandInIrqbalance(host.root) as irqbalance:
        host.tune(quiet("4"))
        irqbalance.run_round()
        for container in (quiet("5"), quiet("6"), quiet("7")):
            host.tune()
            host.crash()
            host.tune(container)
            assert irqbalance.banned_cpus == container.cpus
        host.tune()
        assert irqbalance.commands[-1] == "settings cpus NULL"


def test_a_ban_that_the_operator_makes_meanwhile_is_kept(host, monkeypatch):
    with StandInIrqbalance(host.root) as irqbalance:
        host.tune(quiet("4"))
        irqbalance.banned_cpus = cpus("1")
        irqbalance.run_round()
        later = bans.time.monotonic() + 30
        monkeypatch.setattr(bans.time, "monotonic", lambda: later)
        host.tune(quiet("4"))
        assert irqbalance.banned_cpus == cpus("1,4")
        host.tune()
        assert irqbalance.banned_cpus == cpus("1")


def test_an_unchanged_ban_is_not_sent_again(host):
    with StandInIrqbalance(host.root, cpus("0-3,5-7")) as irqbalance:
        for _ in range(3):
            host.tune(quiet("4"))
        # It would have had no CPU left.
        assert irqbalance.commands == ["settings cpus 4"]


def test_lists_too_long_for_irqbalance(make_host):
    host, scattered = make_host(384), CpuSet.of(range(3, 384, 2))
    numbers = host.add_nic("eth0", NIC, [EMPTY] * 160)
    with StandInIrqbalance(host.root) as irqbalance:
        unmet = host.tune(tuned(str(scattered), devices=(NIC,), quiet=True, own_interrupts=True))
        assert scattered <= irqbalance.banned_cpus
        assert len(host.machine.online - irqbalance.banned_cpus) > 100
        assert irqbalance.banned_interrupts < set(numbers)
        assert str(min(set(numbers) - irqbalance.banned_interrupts)) in unmet["app"]


def test_an_irqbalance_that_hangs_is_reported_only_while_it_lacks_the_ban(host):
    number = host.add_interrupt("nic")
    with StandInIrqbalance(host.root) as irqbalance:
        irqbalance.answering.clear()
        assert "irqbalance" in host.tune(quiet("4"))["app"]
        assert 4 not in host.allowed(number)
        irqbalance.answering.set()
        while host.tune(quiet("4")):
            pass
        irqbalance.answering.clear()
        assert host.tune(quiet("4")) == {}
    assert host.tune(quiet("4-5")) == {}


def test_an_irqbalance_without_a_socket_is_named_once_it_has_had_time_to_make_one(
    host, monkeypatch
):
    (host.root / "sys/fs/cgroup/system.slice/irqbalance.service").mkdir(parents=True)
    assert host.tune(quiet("4")) == {}
    later = bans.time.monotonic() + 30
    monkeypatch.setattr(bans.time, "monotonic", lambda: later)
    assert "irqbalance has no socket" in host.tune(quiet("4"))["app"]
    with StandInIrqbalance(host.root):
        assert host.tune(quiet("4")) == {}


class Killed(BaseException):
    pass


@pytest.mark.parametrize("seed", range(5))
def test_after_any_pods_and_crashes_between_writes_everything_is_as_before(host, monkeypatch, seed):
    chance, real = random.Random(seed), tuner.write_text
    host.add_nic("eth0", NIC, [cpus("2-6"), cpus("7")], node=1)
    host.add_cpufreq([CpuSet.of([cpu]) for cpu in range(8)])
    for _ in range(12):
        host.add_interrupt("disk", CpuSet(chance.randrange(1, 256)))
    before = host.snapshot()

    def write(path, value):
        if chance.random() < 0.05:
            raise Killed
        real(path, value)

    with monkeypatch.context() as patch:
        patch.setattr(tuner, "write_text", write)
        for _ in range(60):
            options = {"max_wakeup_us": chance.choice([0, 5]), "governor": "performance"}
            own = {"devices": (NIC,), "own_interrupts": True} if chance.random() < 0.3 else {}
            taken = CpuSet(chance.randrange(128) << 1)
            try:
                host.tune(*[tuned(str(taken), quiet=True, **options, **own)] * bool(taken))
            except Killed:
                host.crash()
            else:
                assert own or not host.fires_on() & taken
    host.tune()
    assert host.snapshot() == before
    assert not list(host.root.glob("state/*/*"))
