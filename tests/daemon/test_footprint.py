import subprocess
import sys

import pytest

LOADS_THE_CLIENT = """
import sys, httpx2, nri_plugin.kube.connection
httpx2.AsyncHTTPTransport()
print("hpack" in sys.modules)
"""


@pytest.mark.parametrize(
    ("first", "loads_http2"),
    [("", "True"), ("from nri_plugin.daemon.footprint import *; keep_small()", "False")],
    ids=["as the library comes", "in the daemon"],
)
def test_the_apis_client_works_without_http2(first, loads_http2):
    command = [sys.executable, "-c", first + LOADS_THE_CLIENT]
    assert subprocess.check_output(command, text=True).strip() == loads_http2
