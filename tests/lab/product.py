"""Puts this checkout on the guest, which has no network."""

import hashlib
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

from tests.examples import Place, examples_for
from tests.lab.guest import HOME

CHECKOUT = Path(__file__).parents[2]
LOCK = CHECKOUT / "requirements.lock"
SHARE = HOME / "share"
PYTHON = "/opt/nri-cpuset/bin/python"
INSTALLATION = next(each.script for each in examples_for(Place.NODE) if "-m venv" in each.script)
PACKAGE_INSTALLATION = next(
    each.script for each in examples_for(Place.NODE) if "dpkg --install" in each.script
)
HIDE_PYTHON = "for d in bin lib; do mkdir -p /hidden/$d; mv /usr/$d/python3* /hidden/$d; done"
SHOW_PYTHON = "for d in bin lib; do mv /hidden/$d/* /usr/$d; done"
README_COMMANDS = tuple(line.removeprefix("sudo ") for line in INSTALLATION.splitlines())


def share_checkout():
    clone = SHARE / "clone"
    shutil.rmtree(clone, ignore_errors=True)
    for name in ("nri_plugin", "protos", "systemd"):
        shutil.copytree(CHECKOUT / name, clone / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", LOCK.name):
        shutil.copy(CHECKOUT / name, clone)
    for plugin in Path(__file__).parent.glob("*_plugin.py"):
        shutil.copy(plugin, clone)


def share_wheels(python):
    """All that pip needs under that Python. Returns the directory's name in the guest."""
    project = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())
    needed = project["project"]["dependencies"] + project["build-system"]["requires"]
    digest = hashlib.sha256(str(needed).encode() + LOCK.read_bytes()).hexdigest()
    wheels, locked = SHARE / f"wheels-{python}-{digest[:12]}", f"--constraint={LOCK}"
    if not wheels.exists():
        draft, pip = SHARE / "draft", [sys.executable, "-m", "pip", "--quiet"]
        shutil.rmtree(draft, ignore_errors=True)
        # It is published only as source, and pip cannot build for another Python.
        subprocess.run([*pip, "wheel", "--no-deps", locked, "-w", draft, "cgroupspy"], check=True)
        target = [f"--python-version={python}", "--only-binary=:all:", f"--find-links={draft}"]
        target += [f"--platform={tag}_x86_64" for tag in ("manylinux2014", "manylinux_2_28")]
        subprocess.run([*pip, "download", locked, "-d", draft, *target, *needed], check=True)
        draft.rename(wheels)
    return f"/share/{wheels.name}"


def shell_setup(guest):
    """Commands that put a shell in the clone, with a `sudo`, and with wheels in place of PyPI."""
    wheels = share_wheels(guest.sh("py3versions -dv"))
    pip = f"PIP_QUIET=1 PIP_NO_INDEX=1 PIP_FIND_LINKS={wheels} PIP_COMPILE=false"
    return f'export {pip}; sudo() {{ "$@"; }}; cd /share/clone'


def install(guest):
    """As the README says. On a guest that has it already, this is an upgrade."""
    make_venv, pip_install, set_up = INSTALLATION.splitlines()
    # Compiling every module of every library takes minutes here, so compile just those in use.
    # The service's sandbox would not let it do that itself.
    modules = "grpc.aio, nri_plugin.cli.run, nri_plugin.daemon.main, nri_plugin.kube.connection"
    warm_up = f"{PYTHON} -Pc 'import httpcore2, {modules}'"
    guest.sh(
        f"{shell_setup(guest)}; [ -e {PYTHON} ] || {make_venv}; {pip_install}; {warm_up}; {set_up}"
    )


def install_package(guest):
    """Build the .deb and install it as the docs say. On a guest that has it, this is an upgrade."""
    dist = SHARE / "clone/dist"
    if not dist.exists():
        subprocess.run([CHECKOUT / "packaging/build", "deb", "--out", dist], check=True)
    guest.sh(f"cd /share/clone; {PACKAGE_INSTALLATION.removeprefix('sudo ')}")
