from nri_plugin.allocation.workload import Qos
from nri_plugin.control.client import ask
from nri_plugin.monitoring.limits import MAX_TEXT, MAX_TROUBLED
from nri_plugin.simulation.manifest import make_pod
from tests.monitoring.support import output, series

MISTAKES = {f"nri-cpuset/{number:x>200}": "" for number in range(8)}


def test_a_pod_with_countless_troubles_is_cut_short_and_hides_no_other(node):
    def run_both(name):
        crowd = {f"app-{number}": 0.1 for number in range(MAX_TROUBLED + 20)}
        node.run(make_pod(f"{name}-crowd", crowd, Qos.BEST_EFFORT, annotations=MISTAKES))
        node.run(make_pod(name, 0.1, Qos.BEST_EFFORT, annotations=MISTAKES))

    node.daemon.kill()
    run_both("degraded")
    node.daemon.start()
    run_both("refused")
    status = ask(node.run_dir, "status")
    assert status["unlisted"] == {"degraded": 21, "refused": 21, "shared": 0}
    for key, last in (("containers", "degraded"), ("refused", "refused")):
        assert (len(status[key]), status[key][-1]["pod"]) == (MAX_TROUBLED, last)
    assert len(status["containers"][0]["problem"]) == MAX_TEXT
    refused = series(node, "container_refused_seconds", "pod", "container")
    assert (len(refused), "refused app" in refused) == (MAX_TROUBLED, True)
    assert "Too many to list: 21 more refused" in output(node, "status")
