"""`nri-cpuset simulate`, with the real daemon."""

import json
import subprocess

import yaml

from nri_plugin.simulation.node import COMMAND
from nri_plugin.topology.cpuset import CpuSet

cpus = CpuSet.parse
SMALL = ("--machine", "small-2s-12")


def pod(name, cpu, memory="1Gi", **scalars):
    limits = {"cpu": cpu, "memory": memory, **scalars}
    containers = [{"name": "app", "resources": {"limits": limits}}]
    return {"kind": "Pod", "metadata": {"name": name}, "spec": {"containers": containers}}


def deletion(name):
    return {"kind": "Pod", "metadata": {"name": name, "deletionTimestamp": "now"}}


def simulate(*arguments, pods=()):
    command = [*COMMAND, "simulate", *map(str, arguments), *(["-"] if pods else [])]
    return subprocess.run(command, input=yaml.safe_dump_all(pods), capture_output=True, text=True)


def report(*arguments, pods=()):
    done = simulate("--json", *arguments, pods=pods)
    assert (done.returncode, done.stderr) == (0, "")
    return json.loads(done.stdout)


def story(found):
    return [
        (step["action"], step["pod"].removeprefix("default/"), step["containers"][0]["state"])
        for step in found["steps"]
    ]


def test_the_examples_share_the_machine_out():
    found = report()
    exclusive = [each for each in found["containers"] if each["state"] == "exclusive"]
    sets = [cpus(each["cpus"]) for each in exclusive]
    assert [len(each) for each in sets] == [16, 12, 64]
    assert cpus(found["shared"]) == cpus("0-127") - CpuSet.union(sets)
    assert len(cpus(found["shared"])) == 128 - 92
    assert {each["quota"] for each in exclusive} == {None}
    assert {c["cpus"] for c in found["containers"] if c not in exclusive} == {found["shared"]}
    assert cpus(found["steps"][0]["containers"][0]["cpus"]) <= sets[0]
    assert story(found)[-4:] == [
        ("start", "training", "refused"),
        ("delete", "batch", "exclusive"),
        ("retry", "training", "exclusive"),
        ("resize", "database", "exclusive"),
    ]


def test_the_picture_keeps_names_as_text():
    done = simulate(*SMALL, pods=[pod("[red]\x1b[2J", 2), pod("big", 64)])
    assert "[red]\\x1b[2J/app" in done.stdout
    assert "\x1b" not in done.stdout
    assert " AA " in done.stdout
    assert "requested=64, available=9" in done.stdout


def test_the_picture_says_why_whole_cpus_run_shared():
    done = simulate(*SMALL, pods=[pod("no-memory", 2, memory=0)])
    assert "app: shared, as its pod is Burstable" in done.stdout
    assert "example pods" not in done.stdout


def test_the_examples_are_not_taken_for_the_users_pods():
    lines = simulate().stdout.splitlines()
    assert lines[0].startswith("These are example pods")
    assert all(line == line.rstrip() for line in lines)


def test_a_terminal_without_unicode_gets_escapes(monkeypatch):
    monkeypatch.setenv("PYTHONIOENCODING", "ascii")
    assert "caf\\xe9/app" in simulate(*SMALL, pods=[pod("caf\xe9", 2)]).stdout


def test_kubelet_admits_by_what_the_node_has():
    gpu, pages = {"nvidia.com/gpu": 1}, {"hugepages-1Gi": "2Gi"}
    found = report(
        *SMALL,
        *("--has", "nvidia.com/gpu=1", "--has", "hugepages-1Gi=2Gi@1"),
        pods=[
            pod("first", 2, **gpu, **pages),
            pod("second", 2, "64Gi", **gpu),
            pod("third", 1, "20Gi"),
            pod("first", 2, "16Gi", **gpu, **pages),
            deletion("third"),
            pod("first", 2),
        ],
    )
    assert story(found) == [
        ("start", "first", "exclusive"),
        ("start", "second", "not admitted"),
        ("start", "third", "exclusive"),
        ("resize", "first", "exclusive"),
        ("delete", "third", "exclusive"),
        ("retry", "first", "exclusive"),
        ("replace", "first", "exclusive"),
    ]
    first, second, _, resized, _, retried, _ = (step["containers"][0] for step in found["steps"])
    assert first["numa_nodes"] == "1"
    assert second["problem"].endswith(
        "memory: requested=64Gi, used=1Gi, capacity=30Gi; "
        "nvidia.com/gpu: requested=1, used=1, capacity=1"
    )
    assert "requested=16Gi, used=20Gi" in resized["problem"]
    assert not retried["problem"]


def test_only_the_policy_is_taken_from_a_config(tmp_path):
    config = tmp_path / "config.yaml"
    paths = ("hostRoot", "runDir", "stateDir", "nriSocket", "kubeletRoot", "kubeletConfig")
    config.write_text(json.dumps({"reservedsystemcpus": "0-3"} | {key: key for key in paths}))
    assert report(*SMALL, "--config", config, pods=[pod("a", 1)])["reserved"] == "0-3"
    assert list(tmp_path.iterdir()) == [config]


def test_comparing_placements():
    pods = [pod("a", 12), pod("b", 12)]
    found = report("--compare", "--machine", "epyc-genoa-nps1-384", pods=pods)
    spans = {name: [c["l3s"] for c in each["containers"]] for name, each in found.items()}
    assert spans == {"aligned": [1, 1], "kubelet": [1, 2]}


def test_refusals_are_tried_again_once_a_whole_workload_has_changed():
    def scaled(replicas):
        spec = {"replicas": replicas, "template": pod("", 3)}
        return {"kind": "Deployment", "metadata": {"name": "web"}, "spec": spec}

    found = report(*SMALL, pods=[scaled(4), pod("db", 4), scaled(1)])
    # web-3 is refused, and does not start for a moment on the CPUs of web-1.
    assert story(found)[5:] == [
        ("delete", "web-1", "exclusive"),
        ("delete", "web-2", "exclusive"),
        ("delete", "web-3", "refused"),
        ("retry", "db", "exclusive"),
    ]


def test_a_stray_annotation_is_pointed_out_and_changes_nothing():
    stray = pod("db", 2)
    stray["metadata"]["annotations"] = {"nri-cpuset/exclusive.ap": "false"}
    done = simulate("--json", *SMALL, pods=[stray])
    assert "did you mean 'app'" in done.stderr
    assert story(json.loads(done.stdout)) == [("start", "db", "exclusive")]


def test_pod_level_resources_are_resized_in_place():
    def sized(cpu):
        spec = {"resources": {"limits": {"cpu": cpu, "memory": "1Gi"}}}
        return {**pod("db", 0), "spec": {**spec, "containers": [{"name": "app"}]}}

    first, second = report(*SMALL, pods=[sized(2), sized(4)])["steps"]
    before, after = (cpus(step["containers"][0]["cpus"]) for step in (first, second))
    assert (second["action"], len(after)) == ("resize", 4)
    assert before <= after


def test_on_several_nodes_a_pod_waits_unbound_until_one_has_room(tmp_path):
    (config := tmp_path / "config.yaml").write_text("topologyManagerPolicy: single-numa-node")
    pods = [*(pod(name, 4) for name in "abcd"), pod("waits", 3), pod("never", 7), pod("c", 2)]
    found = report(*SMALL, "--nodes", 2, "--config", config, pods=pods)
    first, second = map(story, found["nodes"].values())
    assert [each[:2] for each in first] == [
        ("start", "a"),
        ("start", "c"),
        ("resize", "c"),
        ("start", "waits"),
    ]
    assert {each[2] for each in first + second} == {"exclusive"}
    assert list(found["unscheduled"]) == ["default/never"]
    drawn = simulate(*SMALL, "--nodes", 2, "--config", config, pods=[pod("a", 2), pod("b", 7)])
    assert "No pods: node-2\nb fits no node. On 1 of 2: TopologyAffinityError" in drawn.stdout
