import re
import socket
from contextlib import ExitStack

from nri_plugin.monitoring.listener import MAX_CONNECTIONS
from nri_plugin.monitoring.web import MAX_REQUEST_BYTES
from nri_plugin.simulation.manifest import make_pod
from nri_plugin.simulation.waiting import wait_until
from tests.monitoring.support import series


def connect(node):
    return socket.create_connection(("127.0.0.1", node.metrics_port), timeout=30)


def exchange(node, *pieces):
    with connect(node) as connection, connection.makefile("rb") as answer:
        for piece in pieces:
            connection.sendall(piece)
        return answer.read()


def test_health_follows_the_connection(node):
    assert node.http_get("/healthz") == (200, "ok\n")
    node.port.close()
    wait_until(lambda: node.http_get("/healthz")[0] == 503)
    assert "was lost" in node.http_get("/healthz")[1]
    assert series(node, "connected") == {"": 0}
    node.port.open()
    wait_until(lambda: node.http_get("/healthz")[0] == 200)


def test_standing_by_is_healthy(make_node):
    node = make_node(start=False)
    (node.host.root / "var/lib/kubelet/cpu_manager_state").write_text('{"policyName":"static"}')
    node.daemon.start()
    assert node.http_get("/healthz") == (200, "ok, standing by\n")
    assert series(node, "standby") == {"": 1}


def test_each_request_gets_the_answer_that_fits(node):
    for request, status, end in [
        (b"GET /healthz?verbose HTTP/1.0", 200, b"ok\n"),
        (b"HEAD /metrics HTTP/1.1\r\nHost: node", 200, b"\r\n\r\n"),
        (b"GET / HTTP/1.1", 404, b"try /metrics or /healthz\n"),
        (b"POST /metrics HTTP/1.1", 405, b"use GET\n"),
        (b"\x16\x03\xff", 400, b"HTTP server\n"),
    ]:
        answer = exchange(node, request, b"\r\n", b"\r\n")
        assert answer.startswith(b"HTTP/1.1 %d" % status), request
        assert answer.endswith(end), request
    assert exchange(node, b"x" * (MAX_REQUEST_BYTES + 1)) == b""


def test_idle_clients_are_dropped_and_shut_nobody_out(node):
    with ExitStack() as stack:
        idle = [stack.enter_context(connect(node)) for _ in range(4 * MAX_CONNECTIONS)]
        assert len(node.run(make_pod("db", 2)).cpus()) == 2
        assert node.http_get("/healthz")[0] == 200
        for connection in idle[:-MAX_CONNECTIONS]:
            connection.setblocking(False)
            assert connection.recv(1) == b""


def test_a_port_that_is_taken_is_tried_again(make_node):
    node = make_node(start=False)
    with socket.create_server(("127.0.0.1", node.metrics_port)):
        node.daemon.start()
        assert len(node.run(make_pod("db", 2)).cpus()) == 2
        wait_until(lambda: "Address already in use; will keep trying" in node.daemon.log)
    wait_until(lambda: "serving metrics" in node.daemon.log)
    assert node.http_get("/healthz")[0] == 200


def test_port_zero_is_logged_as_the_real_one(make_node):
    node = make_node(config={"metricsAddress": "127.0.0.1:0"})
    wait_until(lambda: "serving metrics" in node.daemon.log)
    node.metrics_port = int(re.search(r"127.0.0.1:(\d+)/metrics", node.daemon.log)[1])
    assert node.http_get("/healthz")[0] == 200


def test_it_can_be_off(make_node):
    node = make_node(config={"metricsAddress": "off"})
    wait_until(lambda: "registered" in node.daemon.log)
    assert "metrics" not in node.daemon.log
