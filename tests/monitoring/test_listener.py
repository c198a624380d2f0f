import asyncio
import socket
from contextlib import ExitStack

import pytest

from nri_plugin.monitoring import listener
from nri_plugin.monitoring.listener import Endpoint, Listener
from tests.devices.device_tree import until

HUGE = 1 << 24


@pytest.mark.parametrize(
    "request_",
    [pytest.param(b"unfinished", id="in sending"), pytest.param(b"\n", id="in receiving")],
)
def test_a_client_that_stalls_is_hung_up_on(monkeypatch, request_):
    monkeypatch.setattr(listener, "CLIENT_TIMEOUT_S", 0.05)

    async def answer(request, connection):
        return bytes(HUGE)

    async def stall():
        loop, listening = asyncio.get_running_loop(), socket.create_server(("127.0.0.1", 0))
        server = Listener(listening, Endpoint(b"\n", 100, answer))
        serving = asyncio.create_task(server.run())
        with socket.create_connection(listening.getsockname()) as client:
            client.sendall(request_)
            client.setblocking(False)
            await until(lambda: server._talks)
            await until(lambda: not server._talks)
            received = 0
            while more := await loop.sock_recv(client, HUGE):
                received += len(more)
        serving.cancel()
        return received

    assert asyncio.run(stall()) < HUGE


def test_the_slowest_readers_make_room_for_a_new_answer(monkeypatch):
    monkeypatch.setattr(listener, "CLIENT_TIMEOUT_S", 600)
    monkeypatch.setattr(listener, "MAX_UNSENT_BYTES", 2 * HUGE)

    async def answer(request, connection):
        return bytes(HUGE)

    async def read_late():
        loop, listening = asyncio.get_running_loop(), socket.create_server(("127.0.0.1", 0))
        serving = asyncio.create_task(Listener(listening, Endpoint(b"\n", 100, answer)).run())
        with ExitStack() as stack:
            received = {}
            for _ in range(4):
                client = stack.enter_context(socket.create_connection(listening.getsockname()))
                client.sendall(b"\n")
                client.setblocking(False)
                received[client] = len(await loop.sock_recv(client, 1))
            for client in received:
                while more := await loop.sock_recv(client, HUGE):
                    received[client] += len(more)
        serving.cancel()
        return [size == HUGE for size in received.values()]

    assert asyncio.run(read_late()) == [False, False, True, True]
