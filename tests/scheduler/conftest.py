import pytest

from tests.kube.cluster import cluster_session  # noqa: F401
from tests.kube.scheduling import stand_in_cluster


@pytest.fixture
def cluster(cluster_session):  # noqa: F811
    with stand_in_cluster(cluster_session) as made:
        yield made
        for log in (made.extender.log, *(node.daemon.log for node in made.nodes.values())):
            print(log[-3000:])
            assert "Traceback" not in log
