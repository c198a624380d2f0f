"""Asking the daemon over its control socket: one JSON request, and one JSON answer."""

from __future__ import annotations

import json
import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from nri_plugin.errors import UserError

SOCKET_NAME = "control.sock"
MAX_REQUEST_BYTES = 1 << 20
TIMEOUT_S = 30.0


class NotAllowed(UserError):
    """The daemon may well be running, but not for this user to ask."""


@contextmanager
def socket_address(run_dir: Path) -> Iterator[str]:
    """Yield a short name for the socket. An address holds 107 bytes, and `runDir` may be longer."""
    directory = os.open(run_dir, os.O_PATH | os.O_DIRECTORY)
    try:
        yield f"/proc/self/fd/{directory}/{SOCKET_NAME}"
    finally:
        os.close(directory)


def ask(run_dir: Path, command: str, **arguments: object) -> dict[str, Any]:
    request = json.dumps({"command": command, **arguments}).encode()
    if len(request) > MAX_REQUEST_BYTES:
        raise UserError(
            f"the request is larger than the daemon's limit of {MAX_REQUEST_BYTES} bytes"
        )
    path = run_dir / SOCKET_NAME
    try:
        with socket.socket(socket.AF_UNIX) as connection, socket_address(run_dir) as address:
            connection.settimeout(TIMEOUT_S)
            connection.connect(address)
            connection.sendall(request + b"\n")
            with connection.makefile("rb") as stream:
                answer: dict[str, Any] = json.load(stream)
    except (FileNotFoundError, ConnectionRefusedError):
        raise UserError(
            f"the daemon is not running: nothing listens on {path}. "
            "See `systemctl status nri-cpuset`"
        ) from None
    except PermissionError:
        raise NotAllowed(f"permission denied on {path}: run this as root") from None
    except TimeoutError:
        raise UserError(f"the daemon did not answer on {path} within {TIMEOUT_S:g}s") from None
    except (ConnectionError, BlockingIOError, ValueError):
        raise UserError(f"the daemon hung up on {path}: it is busy or stopping") from None
    except OSError as error:
        raise UserError(f"cannot reach the daemon on {path}: {error.strerror}") from error
    if "error" in answer:
        raise UserError(answer["error"])
    return answer
