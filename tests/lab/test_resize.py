import json
import re

import pytest

from tests.lab.guest import eventually
from tests.lab.node import ALL
from tests.lab.pods import container, manifest, sidecar
from tests.lab.processes import cpulist

pytestmark = pytest.mark.lab

SIZES_IN_FORCE = "/var/lib/kubelet/actuated_pods_state"
# Prints the time, the two files and its own CPUs, whenever one of them changes.
WATCH_NOTICES = """trap exit TERM; while sleep 0.5; do
    read now _ </proc/uptime
    read current </run/nri-cpuset/current; read coming </run/nri-cpuset/coming
    set -- $(grep Cpus_allowed_list /proc/self/status)
    [ "$current $coming $2" = "$last" ] || echo "at $now $current $coming $2"
    last="$current $coming $2"
done"""


@pytest.mark.every_suite
@pytest.mark.every_form
def test_growing_and_shrinking_back_gives_the_first_cpus(node):
    (pod,) = node.run(manifest("db", 2))
    first, identity = pod.first_cpus(), pod.id()
    assert len(first) == 2

    grown = pod.resize(6)
    assert len(grown) == 6
    assert grown > first
    assert node.pool() == ALL - grown
    eventually(lambda: pod.quotas() == ["max", "max"])
    assert pod.throttled_when_busy() == 0

    assert pod.resize(2) == first
    eventually(lambda: node.pool() == ALL - first)
    eventually(lambda: pod.quotas() == ["max", "max"])
    assert pod.throttled_when_busy() == 0
    assert (pod.id(), pod.status()["restartCount"]) == (identity, 0)


@pytest.mark.every_form
def test_a_shrink_spares_pinned_threads_and_the_must_keep_set(node):
    # Another user's threads, which the daemon has to read without any capability.
    (pod,) = node.run(manifest("db", 2, securityContext={"runAsUser": 1000}))
    added = pod.resize(6) - pod.first_cpus()
    workers = "".join(f"taskset -c {cpu} sleep 1000 >/dev/null 2>&1 & " for cpu in added)
    pod.exec(workers)
    eventually(lambda: sum(len(cpus) == 1 for cpus in node.masks_of(pod).values()) == 4)

    assert pod.resize(4) == added

    node.sh(f"nri-cpuset keep default/db/app {max(added)}")
    assert pod.resize(1) == {max(added)}


@pytest.mark.every_form
def test_a_shrink_comes_after_its_notice(node):
    app = container("app", 4, then=WATCH_NOTICES)
    (pod,) = node.run(
        manifest(
            "db", app=app, annotations={"scale-down-delay": "8s"}, securityContext={"runAsUser": 1}
        )
    )
    first = pod.first_cpus()
    pod.logged("at ")
    kept = pod.resize(2)

    def first_time(*state):
        lines = [line.split()[1:] for line in pod.log().splitlines() if line.startswith("at ")]
        times = [float(time) for time, *sets in lines if tuple(map(cpulist, sets)) == state]
        assert times, lines
        return times[0]

    assert kept < first
    assert first_time(first, first, first) < first_time(first, kept, first)
    # The watcher can be late in seeing the notice, but never early in seeing the shrink.
    assert eventually(lambda: first_time(kept, kept, kept)) - first_time(first, kept, first) > 4
    assert "Read-only" in pod.exec("touch /run/nri-cpuset/current", check=False).stderr


@pytest.mark.every_form
def test_a_refused_resize_changes_nothing_even_if_the_container_crashes(node):
    (pod,) = node.run(manifest("db", 2, annotations={"topology-policy": "single-numa-node"}))
    first = pod.first_cpus()

    pod.ask_for(10)
    assert "TopologyAffinityError" in pod.resize_refusal()
    assert pod.cpus() == first
    assert node.pool() == ALL - first
    assert pod.throttled_when_busy() == 0

    assert pod.resize(2) == first
    eventually(lambda: pod.quotas() == ["max", "max"])
    assert pod.status()["restartCount"] == 0

    pod.ask_for(10)
    pod.resize_refusal()
    pod.crash()
    assert pod.first_cpus() == first
    assert node.intruders(pod) == []
    assert "default/db/app" in node.sh("nri-cpuset events --kind degraded")


@pytest.mark.every_form
def test_a_container_moves_between_shared_and_exclusive(node):
    (pod,) = node.run(manifest("db", "1500m"))
    assert pod.first_cpus() == ALL

    cpus = pod.resize(2)
    assert len(cpus) == 2
    assert node.pool() == ALL - cpus
    eventually(lambda: pod.quotas() == ["max", "max"])

    pod.resize("1500m")
    eventually(lambda: pod.cpus() == node.pool() == ALL)
    eventually(lambda: pod.quotas()[1] == "150000")

    (other,) = node.run(manifest("other", 2))
    assert pod.cpus() == ALL - other.first_cpus()
    assert pod.status()["restartCount"] == 0


def test_a_kubelet_that_has_lost_its_record_of_sizes_moves_nothing(node):
    (pod,) = node.run(manifest("amnesia", containers=[container("helper", 1), container("app", 5)]))
    before = [pod.first_cpus(name) for name in ("helper", "app")]

    def recorded_limits():
        pods = json.loads(json.loads(node.sh(f"cat {SIZES_IN_FORCE}"))["data"])["entries"]
        containers = pods.get(pod.uid, {}).get("ContainerResources", {})
        return {name: each.get("limits", {}).get("cpu") for name, each in containers.items()}

    node.sh(f"systemctl stop kubelet; rm {SIZES_IN_FORCE}; systemctl start kubelet")
    eventually(lambda: recorded_limits() == {"helper": "1", "app": "5"})

    assert [pod.cpus(name) for name in ("helper", "app")] == before
    assert re.findall(r"default/amnesia/\w+: (\w+)", node.journal()) == ["allocated"] * 2
    eventually(lambda: pod.quotas() == ["max", "max"])


@pytest.mark.every_form
def test_init_cpus_are_freed_and_a_sidecar_and_a_restarted_app_keep_theirs(node):
    helpers = [sidecar("proxy", 1), container("prepare", 6, then="exit 0")]
    (pod,) = node.run(manifest("db", 2, initContainers=helpers, hostPID=True))
    proxy, prepare, app = map(pod.first_cpus, ("proxy", "prepare", "app"))
    assert (len(proxy), len(prepare), len(app)) == (1, 6, 2)
    assert not proxy & (prepare | app)
    eventually(lambda: node.pool() == ALL - proxy - app)

    pod.crash()
    assert pod.first_cpus() == app
    assert [each for each in pod.first_sight() if each.in_a_pod and each.cpus & app] == []
    assert pod.cpus("proxy") == proxy
    assert node.pool() == ALL - proxy - app
