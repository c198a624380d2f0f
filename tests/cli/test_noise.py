import json
import re
import time
from types import SimpleNamespace

import yaml
from click.testing import CliRunner

from nri_plugin.allocation.annotation_index import is_ours
from nri_plugin.cli import main
from nri_plugin.noise import reading
from nri_plugin.simulation.manifest import make_pod
from nri_plugin.topology.cpuset import CpuSet
from tests.monitoring.support import HOSTILE, REPOSITORY, failure, report
from tests.noise.support import table, thread_files
from tests.trees import CPU, write_tree


def counters(node, pod, factor, name="kubelet"):
    """Write the kernel's files as they are after `factor` periods of the same noise."""
    cpu, online = pod.cpus().lowest, list(node.machine.online)
    interrupts = {
        "LOC": ({cpu: 250 * factor, 0: 999 * factor}, "Local timer interrupts"),
        **{str(n): ({cpu: (n - 900) * factor}, "PCI-MSI") for n in range(901, 909)},
    }
    files = {
        f"{CPU}/nohz_full": "\n",
        "proc/interrupts": table(online, interrupts),
        "proc/softirqs": table(online, {"NET_RX": ({cpu: 30 * factor}, "")}),
    }
    for number in range(901, 909):
        files[f"proc/irq/{number}/smp_affinity_list"] = str(node.machine.online)
        files[f"sys/kernel/irq/{number}/actions"] = f"{name}-rx"
    own, busy = pod.containers["app"].cgroup, {"cpu": cpu, "switches": (4 * factor, factor)}
    files |= thread_files(900_001, name, node.machine.online, "system.slice/k.service", **busy)
    files |= thread_files(900_002, f"{name}-poll", pod.cpus(), own, **busy)
    write_tree(node.host.root, files)


def measure(node, monkeypatch, meanwhile, *options):
    clock = SimpleNamespace(monotonic=time.monotonic, sleep=lambda _: meanwhile())
    monkeypatch.setattr(reading, "time", clock)
    words = ["noise", "default/upf/app", "--config", str(node.config_path), *options]
    return CliRunner().invoke(main, words, catch_exceptions=False)


def test_each_source_is_counted_and_has_its_remedy(node, monkeypatch):
    pod = node.run(make_pod("upf", 2))
    counters(node, pod, 1)
    found = json.loads(measure(node, monkeypatch, lambda: counters(node, pod, 3), "--json").stdout)
    assert (found["cpus"], found["seconds"], found["threads"]) == (str(pod.cpus()), 5, 1)
    assert found["interrupts"][:2] == [
        {"name": "Local timer interrupts (LOC)", "count": 500, "remedy": "nohz_full"},
        {"name": "kubelet-rx (IRQ 908)", "count": 16, "remedy": "quiet"},
    ]
    assert found["softirqs"] == [{"name": "NET_RX", "count": 60, "remedy": "quiet"}]
    assert found["involuntary_switches"] == [
        {"name": "kubelet-poll", "count": 2, "remedy": "preempted"}
    ]
    name = "kubelet in system.slice/k.service"
    assert found["tasks"] == [
        {"name": name, "count": 10, "allowed": 1, "seen": 1, "remedy": "slices"}
    ]
    assert [(each["id"], each["change"]) for each in found["remedies"]] == [
        ("quiet", "pod"),
        ("slices", "config"),
        ("nohz_full", "boot"),
        ("preempted", "workload"),
    ]
    assert "add default to allowAnnotations.quiet" in found["remedies"][0]["text"]


def test_the_text_sums_up_long_lists_and_keeps_names_as_text(node, monkeypatch):
    pod = node.run(make_pod("upf", 2))
    counters(node, pod, 1, HOSTILE)
    text = measure(node, monkeypatch, lambda: counters(node, pod, 2, HOSTILE)).stdout
    assert all(line.isprintable() for line in text.split("\n"))
    lines = [" ".join(line.split()) for line in text.splitlines()]
    shown = r'a"\\n<3>\x1b[2J[bold]:smile:\u202e'
    assert f"8 1 {shown}-rx (IRQ 908)" in lines
    assert "6 1 and 3 more" in lines
    assert f"1 4 {shown}-poll" in lines
    assert f"5 2 {shown} in system.slice/k.service: 1 thread, 1 seen running" in lines
    assert lines[lines.index("What would help") + 1].startswith("1 Annotate the pod with")


def test_what_the_pod_and_the_node_have_reaches_the_advice(make_node):
    node = make_node(config={"allowAnnotations": {"quiet": "*"}, "isolatedCPUs": "2-5"})
    annotations = {"nri-cpuset/quiet": "true", "nri-cpuset/cpu-options": "prefer-isolated-cpus"}
    pod = node.run(make_pod("upf", 2, annotations=annotations))
    counters(node, pod, 1)
    write_tree(node.host.root, thread_files(900_003, "kworker/u32:0", node.machine.online))
    found = report(node, "noise", "default/upf/app", "--seconds=1")
    remedies = {each["id"] for each in found["remedies"]}
    assert "idle-workers" in remedies
    assert "quiet" not in remedies


def test_a_resize_meanwhile_spoils_the_measurement(node, monkeypatch):
    pod = node.run(make_pod("upf", 2))
    counters(node, pod, 1)
    done = measure(node, monkeypatch, lambda: pod.resize(cpus=4))
    assert (done.exit_code, done.stdout) == (1, "")
    assert "resized or restarted" in done.stderr


def test_a_mistake_is_named(node):
    for name, size in {"upf": 2, "web": 0.5, "big": 200}.items():
        node.run(make_pod(name, size))
    for arguments, words in [
        (["default/web/app"], "runs in the shared pool"),
        (["default/big/app"], "is not running"),
        (["default/upf/ap"], "did you mean default/upf/app?"),
        (["default/upf/app"], f"cannot read {node.host.root}/proc/interrupts"),
        (["default/upf/app", "--seconds=601"], "1<=x<=600"),
    ]:
        assert words in failure(node, "noise", *arguments)


def test_the_page_on_quiet_cpus_builds_a_pod_that_starts_on_the_isolated_cpus(make_node):
    page = (REPOSITORY / "docs/quiet-cpus.md").read_text()
    pod, *steps = map(yaml.safe_load, re.findall(r"```yaml\n(.*?)```", page, re.DOTALL))
    config = {}
    for step in steps:
        (pod["metadata"]["annotations"] if is_ours(min(step)) else config).update(step)
    node = make_node(config=config)
    (planned,) = report(node, "plan", "-", stdin=json.dumps(pod))["containers"]
    assert planned["state"] == "exclusive", planned
    assert CpuSet.parse(planned["cpus"]) <= CpuSet.parse(config["isolatedCPUs"])
