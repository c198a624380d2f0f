from tests.daemon.conftest import make_node, node

__all__ = ["make_node", "node"]
