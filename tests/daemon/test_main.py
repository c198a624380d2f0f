import asyncio
import signal

import pytest

from nri_plugin.daemon.main import every
from tests.daemon.support import wait_until, with_prelude


def test_a_chore_is_logged_whenever_it_begins_to_fail_and_stops_no_other(caplog):
    script, others = [OSError("gone"), OSError("gone"), None, OSError("gone")], []

    async def failing():
        if not script:
            raise asyncio.CancelledError
        if error := script.pop(0):
            raise error

    async def other():
        others.append(1)

    with pytest.raises(asyncio.CancelledError):
        asyncio.run(every(0, failing, other))
    assert (caplog.messages, len(others)) == (["gone", "gone"], 4)


USE_TLS = """
import signal, sys
def report(*_):
    import asyncio.sslproto, http.client
    http.client.HTTPSConnection("localhost")
    print("asyncio has TLS:", asyncio.sslproto.ssl is not None, file=sys.stderr, flush=True)
signal.signal(signal.SIGUSR1, report)
"""


def test_tls_works_in_the_daemon(make_node):
    node = make_node(start=False)
    with_prelude(node, USE_TLS)
    node.daemon.signal(signal.SIGUSR1)
    wait_until(lambda: "asyncio has TLS: True" in node.daemon.log)
