from contextlib import ExitStack

import pytest

from tests.kube.cluster import cluster_session  # noqa: F401
from tests.kube.scheduling import clear, stand_in_cluster


@pytest.fixture
def cluster(cluster_session):  # noqa: F811
    with ExitStack() as stack:
        stack.callback(clear, cluster_session)
        made = stack.enter_context(stand_in_cluster(cluster_session))
        yield made
        for log in (made.extender.log, *(node.daemon.log for node in made.nodes.values())):
            print(log[-3000:])
            assert "Traceback" not in log
