from dataclasses import replace

import pytest

from nri_plugin.noise.facts import Boot
from nri_plugin.noise.remedies import remedy_for
from nri_plugin.noise.sources import Cause
from tests.noise.support import SUBJECT, cpus

PLAIN, TICKLESS = Boot(), Boot(cpus("2-7"))
DOMAIN = Boot(isolcpus=cpus("2-7"), flags=frozenset({"domain"}))
MANAGED = Boot(isolcpus=cpus("2-7"), flags=frozenset({"managed_irq"}))


@pytest.mark.parametrize(
    ("cause", "has", "boot", "remedy"),
    [
        (Cause.DEVICE, {}, PLAIN, "quiet"),
        (Cause.DEVICE, {"quiet": True}, PLAIN, "not-moved"),
        (Cause.DEVICE_WORK, {}, PLAIN, "quiet"),
        (Cause.DEVICE_WORK, {"quiet": True}, PLAIN, "own-traffic"),
        (Cause.UNBOUND_WORK, {}, PLAIN, "quiet"),
        (Cause.UNBOUND_WORK, {"quiet": True}, PLAIN, "idle-workers"),
        (Cause.MANAGED, {"quiet": True}, DOMAIN, "managed_irq"),
        (Cause.MANAGED, {}, MANAGED, "own-queue"),
        (Cause.TICK, {}, Boot(None), "other-kernel"),
        (Cause.TICK, {}, Boot(cpus("3-7")), "nohz_full"),
        (Cause.TICK, {}, TICKLESS, "one-thread"),
        (Cause.TICK, {"cpus": cpus("0,2")}, TICKLESS, "boot-cpu"),
        (Cause.BALANCING, {}, MANAGED, "load-balancing"),
        (Cause.BALANCING, {"partitions": False}, PLAIN, "domain"),
        (Cause.BALANCING, {"partitions": False, "load_balancing": False}, PLAIN, "domain"),
        (Cause.BALANCING, {"load_balancing": False}, PLAIN, "nohz_full"),
        (Cause.KERNEL_THREAD, {"isolation": "partition"}, PLAIN, "load-balancing"),
        (Cause.KERNEL_THREAD, {"isolation": "isolated"}, PLAIN, "not-balanced"),
        (Cause.BALANCING, {"isolation": "partition", "isolated": cpus("2-5")}, PLAIN, "nohz_full"),
        (Cause.KERNEL_THREAD, {}, DOMAIN, "not-balanced"),
        (Cause.HOST, {}, PLAIN, "slices"),
        (Cause.HOST, {"isolation": "slices"}, PLAIN, "outside-slices"),
        (Cause.HOST, {"isolation": "partition"}, PLAIN, "no-partition"),
        (Cause.HOST, {"load_balancing": False}, PLAIN, "no-partition"),
    ],
)
def test_what_is_there_already_is_not_advised_again(cause, has, boot, remedy):
    assert remedy_for(cause, replace(SUBJECT, **has), boot).id == remedy


def test_every_cause_has_a_remedy():
    assert all(remedy_for(cause, SUBJECT, PLAIN).text.endswith(".") for cause in Cause)


def test_the_config_is_named_only_while_the_namespace_may_not_use_the_annotation():
    step = "add telco to allowAnnotations.quiet"
    assert step in remedy_for(Cause.DEVICE, SUBJECT, PLAIN).text
    assert step not in remedy_for(Cause.DEVICE, replace(SUBJECT, allowed=["quiet"]), PLAIN).text


@pytest.mark.parametrize(
    ("cause", "isolated", "boot", "arguments"),
    [
        pytest.param(Cause.TICK, "", PLAIN, "nohz_full=2-3", id="its own CPUs"),
        pytest.param(Cause.TICK, "2-5", PLAIN, "nohz_full=2-5", id="all that it may get"),
        pytest.param(Cause.TICK, "", Boot(cpus("6")), "nohz_full=2-3,6", id="others keep theirs"),
        pytest.param(
            Cause.MANAGED, "2-7", DOMAIN, "isolcpus=domain,managed_irq,2-7", id="flags are kept"
        ),
        pytest.param(
            Cause.MANAGED,
            "",
            Boot(cpus("6")),
            "isolcpus=managed_irq,2-3,6 nohz_full=2-3,6",
            id="the two lists stay the same",
        ),
    ],
)
def test_boot_arguments_are_ready_to_paste(cause, isolated, boot, arguments):
    text = remedy_for(cause, replace(SUBJECT, isolated=cpus(isolated)), boot).text
    assert text.startswith(f"Boot with {arguments}. ")
    assert ("prefer-isolated-cpus" in text) == (not isolated)
