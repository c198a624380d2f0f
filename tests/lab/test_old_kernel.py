"""Linux 6.1, which erases threads' own masks when their cpuset changes, with systemd 252."""

import pytest

from tests.lab.guest import eventually
from tests.lab.node import ALL
from tests.lab.pods import manifest

pytestmark = [pytest.mark.lab, pytest.mark.suites("bookworm")]


def test_a_pod_is_pinned_resized_and_restarted_and_threads_keep_their_masks(node):
    assert node.sh("uname -r").startswith("6.1.")
    assert node.sh("systemctl --version").startswith("systemd 252")
    assert node.doctor() == {}
    # Another user's threads, whose masks only a capability lets the daemon set.
    (pod,) = node.run(manifest("db", 2, securityContext={"runAsUser": 1000}))
    first = pod.first_cpus()
    one = frozenset([max(first)])
    assert (len(first), node.pool(), node.intruders(pod)) == (2, ALL - first, [])
    pod.exec(f"taskset -c {max(one)} sleep 1000 >/dev/null 2>&1 &")

    def pinned():
        (pid,) = [pid for pid, cpus in node.masks_of(pod).items() if cpus == one] or [0]
        assert pid
        return pid

    def only_the_worker_is_pinned(cpus):
        masks = node.masks_of(pod)
        assert (masks.pop(worker), set(masks.values())) == (one, {cpus})
        assert (node.pool(), pod.quotas()) == (ALL - cpus, ["max", "max"])

    worker = eventually(pinned)
    grown = pod.resize(4)
    assert (len(grown), grown > first) == (4, True)
    eventually(lambda: only_the_worker_is_pinned(grown))
    assert pod.resize(1) == one
    regrown = pod.resize(2)
    eventually(lambda: only_the_worker_is_pinned(regrown))
    node.sh("systemctl daemon-reload; systemctl restart nri-cpuset")
    eventually(lambda: only_the_worker_is_pinned(regrown))

    pod.crash()
    assert (pod.first_cpus(), node.intruders(pod)) == (regrown, [])
