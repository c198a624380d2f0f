"""Running `systemctl`, and telling when systemd has to reload.

At a reload systemd rebuilds every container's device filter from what the runtime told it, so a
container loses the devices that an OCI hook added. Nothing here reloads unless it is asked to.
"""

from __future__ import annotations

import os
import subprocess

from nri_plugin.errors import UserError
from nri_plugin.host.systemd import UNIT

JOURNAL = "see `journalctl -u nri-cpuset -n 20`"
RELOAD_COST = (
    f"systemd has an older copy of {UNIT}, which only a reload replaces. At a reload, running "
    "containers lose any device that an OCI hook gave them, until they restart. Devices from CDI "
    "and device plugins stay."
)


def systemctl(*arguments: str) -> str:
    """Run the command and return its output. Raises UserError if it fails."""
    command = ["systemctl", *arguments]
    # If systemd itself makes the links of `enable`, it then asks for a reload of every unit.
    environment = os.environ | {"SYSTEMCTL_INSTALL_CLIENT_SIDE": "1"}
    try:
        result = subprocess.run(command, capture_output=True, text=True, env=environment)
    except OSError as error:
        raise UserError(f"cannot run systemctl: {error.strerror}") from error
    if result.returncode:
        raise UserError(f"`{' '.join(command)}` failed; {JOURNAL}\n{result.stderr.strip()}")
    return result.stdout.strip()


def needs_reload(*, rewriting: bool) -> bool:
    """Say whether systemd would start our unit from an outdated copy of its files.

    Call this before `rewriting` the unit. One that systemd has not loaded is read at its start.
    """
    if _property(UNIT, "LoadState") == "not-found":
        return False
    # After anyone's `enable --no-reload` every unit is said to need one, even one without files.
    return rewriting or (
        _property(UNIT, "NeedDaemonReload") == "yes"
        and _property("-.slice", "NeedDaemonReload") != "yes"
    )


def _property(unit: str, name: str) -> str:
    return systemctl("show", "--value", f"--property={name}", "--", unit)
