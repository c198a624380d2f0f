import json
import os
import socket
import stat
from contextlib import contextmanager

import pytest

from nri_plugin.control.client import MAX_REQUEST_BYTES, SOCKET_NAME, ask
from nri_plugin.errors import UserError

NOBODY = 65534


@contextmanager
def as_nobody():
    os.seteuid(NOBODY)
    try:
        yield
    finally:
        os.seteuid(0)


def test_only_the_owner_may_open_the_socket(node):
    assert stat.S_IMODE((node.run_dir / SOCKET_NAME).stat().st_mode) == 0o600


@pytest.mark.skipif(os.geteuid() != 0, reason="needs a second user")
def test_another_user_is_turned_away_even_if_the_modes_are_widened(node):
    with as_nobody(), pytest.raises(UserError, match=r"permission denied on .*: run this as root"):
        ask(node.run_dir, "status")
    for path in (node.directory, node.run_dir, node.run_dir / SOCKET_NAME):
        path.chmod(0o777)
    with as_nobody(), pytest.raises(UserError, match="permission denied: run this as root"):
        ask(node.run_dir, "status")


def test_a_long_run_dir_works(make_node, tmp_path):
    run_dir = tmp_path / ("long" * 50)
    make_node(config={"runDir": str(run_dir)})
    assert ask(run_dir, "status")["connected"]


def test_a_dead_daemon_is_told_as_such_and_its_socket_is_replaced(node):
    node.daemon.kill()
    with pytest.raises(UserError, match="the daemon is not running"):
        ask(node.run_dir, "status")
    node.daemon.start()
    assert ask(node.run_dir, "status")["connected"]
    node.daemon.stop()
    assert not (node.run_dir / SOCKET_NAME).exists()


def test_a_bad_request_gets_an_error(node):
    for request in (
        b"hello",
        b'{"command": "\xff"}',
        b'{"command": "dance"}',
        b'{"command": "keep", "subject": 3}',
        b'{"command": "events", "query": {"limit": -1}}',
        b'{"command": "plan", "pods": [7]}',
        b'{"x": ' + b"[" * 100_000,
    ):
        with socket.socket(socket.AF_UNIX) as connection, connection.makefile() as answer:
            connection.connect(str(node.run_dir / SOCKET_NAME))
            connection.sendall(request + b"\n")
            assert "cannot read the request" in json.load(answer)["error"], request[:50]
    with pytest.raises(UserError, match="larger than the daemon's limit"):
        ask(node.run_dir, "explain", subject="x" * MAX_REQUEST_BYTES)
