import asyncio
import socket

import pytest

from nri_plugin.config.kubeconfig import Login
from nri_plugin.kube.connection import FAILURES, Connection, explain


def test_a_token_that_cannot_be_sent_is_not_quoted():
    async def get(port):
        connection = Connection(
            Login({"server": f"http://127.0.0.1:{port}"}, {"token": "se\ncret"})
        )
        try:
            await connection.get("/api", {})
        finally:
            await connection.close()

    with socket.create_server(("127.0.0.1", 0)) as server, pytest.raises(FAILURES) as failure:
        asyncio.run(get(server.getsockname()[1]))
    assert explain(failure.value) == (0, "the token has a character that HTTP does not allow")
