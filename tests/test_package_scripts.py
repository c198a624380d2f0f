"""The packages' scripts, moved into a directory with stubs for the programs that they run."""

import os
import re
import subprocess

import pytest

from tests.examples import ROOT

UNIT = "etc/systemd/system/nri-cpuset.service"
RESTART = "try-restart nri-cpuset.service"


def run_script(name, root, *, unit, exits=0, upgrade=""):
    """Return its status and what it ran. `unit` is the service's state, or None without one."""
    stubs = {
        "opt/nri-cpuset/bin/nri-cpuset": f'echo "$@" >>{root}/ran; exit {exits}',
        "bin/systemctl": f'[ "$1" != is-enabled ] || exit {int(unit != "enabled")}\n'
        f'echo "$@" >>{root}/ran',
        "run/systemd/system/any": "",
        "ran": None,
        **({UNIT: ""} if unit else {}),
    }
    for path, text in stubs.items():
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        (root / path).write_text("" if text is None else f"#!/bin/sh\n{text}\n")
        (root / path).chmod(0o755)
    script = re.sub(r"/(opt|run|etc)/", rf"{root}/\1/", (ROOT / "packaging" / name).read_text())
    environment = {"PATH": f"{root}/bin:{os.defpath}", "upgrade": upgrade}
    done = subprocess.run(["sh", "-ec", script], env=environment, capture_output=True)
    return done.returncode, (root / "ran").read_text().splitlines()


@pytest.mark.parametrize("upgrade", ["0.1.0-1", ""], ids=["of a package", "of pip's service"])
@pytest.mark.parametrize(
    ("unit", "exits", "expected"),
    [
        ("enabled", 0, (0, ["install"])),
        ("enabled", 3, (0, ["install"])),
        ("enabled", 1, (1, ["install", RESTART])),
        ("disabled", 0, (0, [RESTART])),
    ],
)
def test_an_upgrade_fails_if_install_does_and_enables_nothing(
    tmp_path, upgrade, unit, exits, expected
):
    found = run_script("after-install.sh", tmp_path, unit=unit, exits=exits, upgrade=upgrade)
    assert found == expected


def test_a_first_installation_stays_although_the_node_is_not_ready(tmp_path):
    status, ran = run_script("after-install.sh", tmp_path, unit=None, exits=1)
    assert (status, ran[0]) == (0, "install")


@pytest.mark.parametrize(
    ("unit", "exits", "expected"),
    [("enabled", 0, (0, ["uninstall"])), ("enabled", 1, (1, ["uninstall"])), (None, 1, (0, []))],
)
def test_a_removal_depends_on_uninstall_if_there_is_a_service(tmp_path, unit, exits, expected):
    assert run_script("before-removal.sh", tmp_path, unit=unit, exits=exits) == expected
