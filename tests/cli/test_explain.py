import pytest

from nri_plugin.allocation.workload import Qos
from nri_plugin.control.client import ask
from nri_plugin.simulation.manifest import make_pod
from tests.monitoring.support import failure, output


def explained(node, pod):
    return " ".join(output(node, "explain", f"default/{pod}/app").split())


def test_an_exclusive_container_has_reasons_and_a_history(node):
    db = node.run(make_pod("db", 2))
    first, why = db.cpus(), ask(node.run_dir, "explain", subject="default/db/app")["why"]
    db.resize(cpus=4)
    text = explained(node, "db")
    assert f"has CPUs {db.cpus()} to itself" in text
    assert "Spans 2 cores" in text
    assert f"Granted {first}, then {db.cpus() - first}" in text
    assert f"grown to CPUs {db.cpus()} (Resized): was on {first}" in text
    assert why
    assert all(sentence in text for sentence in why), "a resize hides the first placement"
    db.stop_container()
    assert "are held for its start" in explained(node, "db")
    db.delete()
    assert "no longer runs" in explained(node, "db")
    assert "no container default/never/app" in failure(node, "explain", "default/never/app")


def test_cpus_that_an_init_container_has_borrowed_are_still_held(node):
    db = node.run(make_pod("db", 2, init={"init": 15}))
    cpus = db.cpus()
    db.remove_containers()
    assert db.start_container("init")
    assert f"CPUs {cpus} are held for its start" in explained(node, "db")


def test_first_reasons_outlast_a_restart_but_not_the_pod(node):
    def first_why():
        return ask(node.run_dir, "explain", subject="default/db/app")["first_why"]

    db = node.run(make_pod("db", 2))
    db.resize(cpus=4)
    reasons = first_why()
    db.restart()
    assert first_why() == reasons != []
    db.delete()
    namesake = node.run(make_pod("db", 0.5))
    assert namesake.resize(cpus=2)
    assert namesake.resize(cpus=4)
    assert first_why() == []


def test_a_daemon_that_stands_by_does_not_deny_that_a_container_runs(make_node):
    node = make_node(start=False)
    (node.host.root / "var/lib/kubelet/cpu_manager_state").write_text('{"policyName":"static"}')
    node.daemon.start()
    node.run(make_pod("db", 2))
    assert "standing by" in failure(node, "explain", "default/db/app")


def test_a_shared_container_is_told_what_keeps_it_there(node):
    for pod, words in [
        (make_pod("a", 2, Qos.BURSTABLE), "Burstable, not Guaranteed"),
        (make_pod("b", 1.5), "1500m, which is not a whole number"),
        (make_pod("c", 2, annotations={"nri-cpuset/exclusive": "false"}), "annotation is false"),
    ]:
        node.run(pod)
        assert words in explained(node, pod.name)


@pytest.mark.parametrize(
    ("config", "resize", "fits"),
    [
        pytest.param({}, False, 11, id="all that is free"),
        pytest.param({"topologyManagerPolicy": "single-numa-node"}, False, 6, id="one NUMA node"),
        pytest.param({"cpuManagerPolicyOptions": {"full-pcpus-only": True}}, False, 10, id="cores"),
        pytest.param({}, True, 11, id="a resize counts what it has"),
    ],
)
def test_the_size_said_to_fit_is_the_largest_that_does(make_node, config, resize, fits):
    node = make_node("small-2s-12", config)
    big = node.run(make_pod("big", 2 if resize else 12))
    if resize:
        big.resize(cpus=12)
    assert f"The most that fits now is {fits} CPUs." in explained(node, "big")
    big.delete()
    assert node.run(make_pod("larger", fits + 1)).refusals
    assert len(node.run(make_pod("fitting", fits)).cpus()) == fits


def test_a_refusal_says_when_room_has_come(node):
    first, _ = node.run(make_pod("first", 10)), node.run(make_pod("second", 10))
    first.delete()
    assert "It fits now" in explained(node, "second")
