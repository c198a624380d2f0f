import json

import pytest

from tests.lab.pods import SPIN, container, manifest

pytestmark = pytest.mark.lab

NIC = r"$(awk -F: '/virtio[0-9]+-input\.0/ { print $1 + 0; exit }' /proc/interrupts)"
# Each line goes out through ssh, and so through the NIC.
CHATTER = "sh -c 'while :; do echo >&2; sleep 0.2; done'"


def noise(node, name, cpu):
    """Measure beside a host process that asks for `cpu`, and keeps the NIC busy."""
    script = f"""{CHATTER} >/dev/null & chatter=$!; trap 'kill $chatter' EXIT
        taskset -pc {cpu} $chatter >/dev/null || true
        nri-cpuset noise default/{name}/app --seconds=2 --json"""
    found = json.loads(node.sh(script))
    print(json.dumps(found, indent=1))
    return found


def remedies(rows, words):
    """The remedies of the rows whose names have these words, and that counted something."""
    return {each["remedy"] for each in rows if words in each["name"] and each["count"]}


def test_noise_names_what_was_put_on_a_containers_cpus(node):
    node.configure(hostIsolation="none")
    spinner = container("app", 1, then=f"trap exit TERM; {SPIN}")
    (pod,) = node.run(manifest("plain", app=spinner))
    (cpu,), nic = pod.cpus(), node.sh(f"echo {NIC}")
    node.write(f"/proc/irq/{nic}/smp_affinity_list", str(cpu))

    found = noise(node, "plain", cpu)
    assert (found["cpus"], found["threads"]) == (str(cpu), 1)
    assert remedies(found["interrupts"], f"(IRQ {nic})") == {"quiet"}
    assert remedies(found["interrupts"], "(LOC)") == {"nohz_full"}
    assert remedies(found["softirqs"], "NET_RX") == {"quiet"}
    assert remedies(found["involuntary_switches"], "sh") == {"preempted"}
    assert remedies(found["tasks"], "sh in ") == {"slices"}
    allowed = {each["remedy"] for each in found["tasks"]}
    assert {"per-cpu", "quiet", "load-balancing"} <= allowed
    assert "other-container" not in allowed
