import pytest

from tests.chart.pod import ChartPod
from tests.daemon.conftest import make_node  # noqa: F401
from tests.kube.cluster import cluster, cluster_session  # noqa: F401


@pytest.fixture
def make_pod_of_chart(make_node):  # noqa: F811
    pods = []

    def make(**options):
        pods.append(ChartPod(make_node(start=False, **options)))
        return pods[-1]

    yield make
    for pod in pods:
        pod.stop()


@pytest.fixture
def chart(make_pod_of_chart):
    """The chart's pod on a node, not yet started."""
    return make_pod_of_chart()
