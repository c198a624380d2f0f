"""The .deb on a node. The guest of the bookworm suite is set up from it, with Python hidden."""

import subprocess
import sys

import pytest

from tests.lab import product
from tests.lab.guest import eventually
from tests.lab.node import ALL, CONFIG
from tests.lab.pods import manifest

pytestmark = [pytest.mark.lab, pytest.mark.suites("bookworm")]

FIRST_RELEASE = "f56f6ef"
PREFIX = "/opt/nri-cpuset"
PURGE = "dpkg --purge nri-cpuset"


def program_of_the_service(node):
    return node.sh(f"readlink /proc/{node.service('MainPID')}/exe")


def install_first_release(node, scratch):
    """As its README says, except that pip runs on the host: in the guest it takes minutes."""
    source, site = scratch / "source", scratch / "site"
    source.mkdir()
    files = subprocess.check_output(["git", "archive", FIRST_RELEASE], cwd=product.CHECKOUT)
    subprocess.run(["tar", "-xC", source], input=files, check=True)
    version = node.sh("py3versions -dv")
    wheels = product.SHARE / product.share_wheels(version).removeprefix("/share/")
    pip = [sys.executable, "-m", "pip", "install", "--quiet", f"--target={site}", "--no-index"]
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-twheel"], cwd=source, check=True)
    only_wheels = [f"--python-version={version}", "--only-binary=:all:", f"--find-links={wheels}"]
    subprocess.run([*pip, *only_wheels, *source.glob("dist/*.whl")], check=True)
    subprocess.run(["tar", "-cf", product.SHARE / "clone/site.tar", "-C", site, "."], check=True)
    node.sh(
        f"python3 -m venv --without-pip {PREFIX}; cd {PREFIX}/lib/python*/site-packages; "
        f"tar -xf /share/clone/site.tar; mv bin/nri-cpuset {PREFIX}/bin; cd {PREFIX}; "
        f"sed -i '1c #!{PREFIX}/bin/python3' bin/nri-cpuset; bin/nri-cpuset install"
    )


def test_the_package_is_purged_and_then_upgrades_a_node_from_the_first_release(node, tmp_path):
    assert node.attempt("python3 --version").returncode == 127
    (pod,) = node.run(manifest("db", 2))
    refused = node.attempt(PURGE)
    assert refused.returncode
    assert "default/db/app" in refused.stderr
    assert node.service("ActiveState") == "active"

    node.delete(pod)
    node.sh(PURGE)
    assert node.pool() == ALL
    assert node.service("ActiveState") == "inactive"
    assert node.sh("find /etc /opt /run /usr/bin /usr/local /var -xdev -name '*nri-cpuset*'") == ""

    node.sh(f"{product.SHOW_PYTHON}; systemctl daemon-reload")
    install_first_release(node, tmp_path)
    assert program_of_the_service(node).startswith("/usr/bin/python")
    pods = node.run(manifest("db", 4), manifest("cache", 1))
    last = max(pods[0].cpus())
    node.sh(f"echo '# Edited.' >>{CONFIG}; nri-cpuset keep default/db/app {last}")

    def state():
        return [(pod.id(), pod.cpus()) for pod in pods], node.pool(), node.sh(f"cat {CONFIG}")

    eventually(lambda: len(node.pool()) == len(ALL) - 5)
    before = state()
    for replaced in ("pip's installation", "the package"):
        daemon = node.service("MainPID")
        product.install_package(node)
        assert node.service("MainPID") != daemon, replaced
        assert program_of_the_service(node).startswith(f"{PREFIX}/python/"), replaced
        assert state() == before, replaced
        assert node.sh(f"cd {PREFIX}; echo * bin/*") == "bin licenses python bin/nri-cpuset"
        assert "kubelet.service" in node.service("Before").split()
        assert node.sh("systemctl is-enabled nri-cpuset") == "enabled"
    assert pods[0].resize(1) == {last}
