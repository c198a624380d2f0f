"""The shell examples that need a node, as printed. The lab is lent what a user's node has."""

import re
import shlex
import shutil
import subprocess
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests.examples import BASH, PODS_YAML, ROOT, Place, examples_for
from tests.lab import product
from tests.lab.guest import eventually
from tests.lab.pods import manifest
from tests.lab.processes import cpulist

pytestmark = pytest.mark.lab

PAGES_WITH_OWN_TEST = ("README.md", "start.md", "resizing.md", "install.md", "from-kubelet.md")


def on_page(page):
    """The installations are left out, since `product` runs them."""
    installations = product.INSTALLATION, product.PACKAGE_INSTALLATION
    ours = [each for each in examples_for(Place.NODE) if each.page == page]
    return [each for each in ours if each.script not in installations]


def run(node, example, setting=":"):
    script = f"{product.shell_setup(node)}\n{setting}\n{example.script}"
    done = node.attempt(shlex.join([*BASH, script]))
    assert done.returncode == 0, f"{example}\n{example.script}\n{done.stdout}{done.stderr}"
    return done.stdout


def lend_jq(node):
    """Copy this machine's jq, with the libraries that the guest lacks."""
    jq, lent = shutil.which("jq"), product.SHARE / "jq"
    assert jq, "the lab's host needs jq"
    lent.mkdir(exist_ok=True)
    libraries = re.findall(r"/\S*/lib(?:jq|onig)\S*", subprocess.getoutput(f"ldd {jq}"))
    for file in (jq, *libraries):
        shutil.copy(file, lent)
    node.write("/usr/local/bin/jq", '#!/bin/sh\nLD_LIBRARY_PATH=/share/jq exec /share/jq/jq "$@"\n')
    node.sh("chmod +x /usr/local/bin/jq")


@contextmanager
def cluster(node, examples):
    """Stand in for a registry, and delete the pods that the examples make."""
    images = re.findall(r"\bbusybox:[\w.]+", "".join(each.script for each in examples))
    for image in set(images):
        node.sh(f"ctr -n k8s.io image tag --force lab.test/busybox:1 docker.io/library/{image}")

    def names():
        return set(node.kubectl("get", "pods", "-o=name").stdout.replace("pod/", "").split())

    before = names()
    try:
        yield
    finally:
        node.delete(*map(node.pod, names() - before))


def test_the_first_pod_and_the_questions_about_it(node):
    """Any page without a test of its own finds `db` on CPUs 2-3, and `big` refused."""
    lend_jq(node)
    shutil.copy(PODS_YAML, product.SHARE / "clone/pods.yaml")
    others = [each for each in examples_for(Place.NODE) if each.page not in PAGES_WITH_OWN_TEST]
    with cluster(node, on_page("README.md")):
        for example in on_page("README.md"):
            run(node, example)
        assert node.pod("db").running().cpus() == {2, 3}
        strict = {"topology-policy": "single-numa-node"}
        (big,) = node.create(manifest("big", 10, annotations=strict))
        big.refusal()

        said = "".join(run(node, each) for each in others)
        assert "default/db/app 2-3\n" in said
        assert "default/big/app is refused" in said
        assert '"cpuIds"' in said


def test_resizing(node):
    (resize,), about_a_refusal = on_page("start.md"), on_page("resizing.md")
    with cluster(node, [resize]):
        shown = re.findall(r"Cpus_allowed_list:\s+(\S+)", run(node, resize))
        first, grown, shrunk = map(cpulist, shown)
        assert (len(first), len(grown)) == (2, 6)
        assert shrunk == first < grown

        node.sh(f"nri-cpuset keep default/db/app {shown[0]}")
        node.pod("db").ask_for(1)
        refusal = node.pod("db").resize_refusal()
        assert refusal in "".join(run(node, each) for each in about_a_refusal)


def test_using_the_lab_by_hand(node):
    with cluster(node, []):
        for example in examples_for(Place.BESIDE_THE_LAB):
            subprocess.run([*BASH, example.script], cwd=ROOT, stdin=subprocess.DEVNULL, check=True)
        eventually(lambda: len(node.pod("example").running().cpus()) == 4)


def test_upgrading_and_uninstalling(node):
    # Installing from nothing again would take a minute.
    venv = Path(product.PYTHON).parents[1]
    node.sh(f"cp -al {venv} {venv}.kept")
    node.undo.callback(
        node.sh, f"rm -rf {venv}; mv {venv}.kept {venv}; {product.README_COMMANDS[-1]}"
    )
    node.drain()  # `kubectl drain` refuses pods that no controller would make again.

    upgrade, uninstall = on_page("install.md")
    for example in (upgrade, *on_page("from-kubelet.md"), uninstall):
        run(node, example, "NODE=lab")
    assert node.service("ActiveState") == "inactive"
    # `uninstall` spares the node a reload, so until one systemd may still list the unit.
    node.sh("systemctl daemon-reload")
    assert node.service("LoadState") == "not-found"
    assert node.attempt(f"ls {venv}").returncode
    assert not node.get("/api/v1/nodes/lab")["spec"].get("unschedulable")
