import json

import pytest

from tests.lab.guest import eventually, lab
from tests.lab.node import ALL
from tests.lab.pods import manifest

pytestmark = pytest.mark.lab

ISOLATED = {12, 13, 14, 15}


@pytest.mark.thorough
def test_pods_start_on_the_same_cpus_after_a_reboot_and_isolcpus_works(node):
    # A static pod starts as soon as kubelet does, long before the API server is back.
    early = json.dumps(manifest("early", 2))
    # Placed afresh, `small` would fill the gap: the reserved CPU's sibling.
    (gap,) = node.run(manifest("gap", 1))
    assert gap.cpus() == {1}
    db, *others = node.run(manifest("db", 4), manifest("cache", 2), manifest("small", 1))
    node.delete(gap)
    before = [pod.cpus() for pod in (db, *others)]
    node.undo.callback(node.drain)
    node.sh("systemctl stop kubelet; systemctl disable --no-reload lab-apiserver.socket")
    node.write("/etc/kubernetes/manifests/early.json", early)

    lab("reboot", "--kernel-args=isolcpus=12-15")
    eventually(lambda: node.sh("grep -q recorded /var/log/pods/*_early-lab_*/app/0.log"))
    node.sh("systemctl enable --no-reload --now lab-apiserver.socket")
    pods = [pod.running(restarts=1) for pod in (db, *others)]
    pods.append(eventually(lambda: node.pod("early-lab")).running())
    first = [pod.first_cpus() for pod in pods]
    assert first[:-1] == before
    taken = frozenset().union(*first)
    assert (list(map(len, first)), len(taken)) == ([4, 2, 1, 2], 9)
    assert not taken & ISOLATED
    for neighbour in node.neighbours():
        neighbour.running(restarts=1)
    assert node.pool() == ALL - ISOLATED - taken
    ready = int(node.service("ActiveEnterTimestampMonotonic"))
    assert ready < int(node.service("ExecMainStartTimestampMonotonic", "kubelet"))

    node.configure(hostIsolation="partition")
    (poller,) = node.run(manifest("poller", 2, annotations={"cpu-options": "prefer-isolated-cpus"}))
    assert len(poller.first_cpus()) == 2
    assert poller.first_cpus() <= ISOLATED
    assert node.sh(f"cat {poller.scope()}/cpuset.cpus.partition") == "isolated"
    assert node.sh(f"cat {db.scope()}/cpuset.cpus.partition") == "root"
    assert [pod.cpus() for pod in pods] == first


@pytest.mark.chart_only
def test_after_a_reboot_the_chart_pins_pods_on_the_cpus_they_had(node):
    (gap,) = node.run(manifest("gap", 1))
    pods = node.run(manifest("db", 4), manifest("cache", 2), manifest("small", 1))
    node.delete(gap)
    before = [pod.cpus() for pod in pods]

    lab("reboot")
    for pod in (*pods, *node.neighbours()):
        pod.running(restarts=1)
    node.connected()
    eventually(lambda: [pod.cpus() for pod in pods] == before)
    eventually(lambda: node.pool() == ALL.difference(*before))
    print("pinned late:", [pod for pod in pods if pod.first_cpus() != pod.cpus()])
