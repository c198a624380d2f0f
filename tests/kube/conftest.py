from tests.daemon.conftest import make_node  # noqa: F401
from tests.kube.cluster import cluster, cluster_session  # noqa: F401
