"""The running guest, as the tests reach it: a shell, kubectl, and the API server for polling."""

import http.client
import json
import runpy
import shlex
import ssl
import subprocess
import time
from contextlib import ExitStack
from pathlib import Path
from urllib.parse import urlsplit

import yaml

LAB = Path(__file__).parent / "vm/lab"
_lab = runpy.run_path(str(LAB))
HOME, STATE, is_running = _lab["HOME"], _lab["STATE"], _lab["qemu_pid"]

PATIENCE_S = 150
"""Many times what any one step takes, since emulation is slow and unevenly so."""
_IDLE_S = 30
"""The API server closes a connection that has been idle for 90 s."""


def lab(*arguments):
    subprocess.run([LAB, *arguments], check=True, stdin=subprocess.DEVNULL)


def has_panicked():
    console = STATE / "console.log"
    return console.exists() and b"Kernel panic" in console.read_bytes()


def eventually(check, patience=PATIENCE_S):
    """Repeat `check` until it returns something other than False or raises no AssertionError."""
    deadline = time.monotonic() + patience
    while True:
        try:
            result = check()
            assert result is not False, f"still not so after {patience} s: {check}"
            return result
        except AssertionError:
            if time.monotonic() > deadline or has_panicked():
                raise
        time.sleep(0.5)


def _run(command, text, check):
    result = subprocess.run(command, input=text, capture_output=True, text=True, timeout=900)
    if check and result.returncode:
        raise AssertionError(f"{command[-1]}: {result.returncode}\n{result.stdout}{result.stderr}")
    return result


class Guest:
    def __init__(self):
        self.undo = ExitStack()
        """Run when the current test, or group of tests, ends."""
        self._connection, self._last_used = None, 0.0

    def attempt(self, script):
        return _run(_lab["ssh"](script), "", check=False)

    def sh(self, script, text=""):
        return _run(_lab["ssh"](f"set -e; {script}"), text, check=True).stdout.strip()

    def write(self, path, text):
        """For the time of the test. What was there comes back afterwards."""
        before, name = self.attempt(f"cat {path}"), shlex.quote(path)
        if before.returncode:
            self.undo.callback(self.sh, f"rm -f {name}")
        else:
            self.undo.callback(self.sh, f"cat >{name}", before.stdout)
        self.sh(f"mkdir -p {Path(path).parent}; cat >{name}", text)

    def edit(self, path, old, new):
        text = self.sh(f"cat {path}")
        assert old in text
        self.write(path, text.replace(old, new) + "\n")

    def kubectl(self, *arguments, text="", check=True):
        options = [f"--kubeconfig={STATE}/kubeconfig", f"--cache-dir={STATE}/cache"]
        return _run([STATE / "kubectl", *options, *arguments], text, check)

    def get(self, path):
        """An object from the API server."""
        status, body = self.request("GET", path)
        assert status == 200, body
        return json.loads(body)

    def request(self, method, path, patch=None, token=None):
        """Return the status and the body. One lasting connection spares a TLS handshake each."""
        config = yaml.safe_load((STATE / "kubeconfig").read_text())
        self._connection = self._connection or http.client.HTTPSConnection(
            urlsplit(config["clusters"][0]["cluster"]["server"]).netloc,
            context=ssl.create_default_context(cafile=STATE / "cert.pem"),
            timeout=60,
        )
        headers = {"Authorization": f"Bearer {token or config['users'][0]['user']['token']}"}
        headers |= {"Content-Type": "application/merge-patch+json"} if patch else {}
        if time.monotonic() > self._last_used + _IDLE_S:
            self.hang_up()
        self._last_used = time.monotonic()
        try:
            self._connection.request(method, path, patch and json.dumps(patch), headers)
            response = self._connection.getresponse()
            body = response.read()
        except (OSError, http.client.HTTPException) as error:
            self.hang_up()
            raise AssertionError(f"the API server does not answer: {error}") from error
        return response.status, body

    def hang_up(self):
        if self._connection:
            self._connection.close()
