from pathlib import Path

import pytest

from nri_plugin.setup.service_unit import template
from tests.setup.support import CONFIG, UNIT


@pytest.mark.parametrize(
    ("script", "line"),
    [("/root/v/nri-cpuset", "ProtectHome=read-only"), ("/tmp/v/nri-cpuset", "PrivateTmp=no")],
)
def test_the_sandbox_is_opened_to_the_installation(tree, installed_at, script, line):
    installed_at(script)
    assert f"Warning: {script}" in tree.run("install").output
    assert line in tree.files()[UNIT].removeprefix(template()).splitlines()


@pytest.mark.parametrize("setting", ["kubeletRoot: /home/k", "kubeletConfig: /home/k.yaml"])
def test_the_sandbox_is_opened_to_kubelets_files(tree, setting):
    tree.configure(setting)
    assert "Warning: /home/k" in tree.run("install").output
    assert "ProtectHome=read-only" in tree.files()[UNIT].splitlines()


def test_the_unit_does_not_depend_on_the_working_directory(tree, monkeypatch):
    tree.config = tree.root / "own.yaml"
    tree.configure("reservedSystemCPUs: 0,4")
    monkeypatch.chdir(tree.root / "usr")
    tree.config = Path("../own.yaml")
    tree.run("install")
    assert " run --config /own.yaml\n" in tree.files()[UNIT]


@pytest.mark.parametrize(("kernel", "allowed"), [("6.1.0-40-amd64", True), ("6.2.0", False)])
def test_it_may_set_threads_masks_only_where_the_kernel_erases_them(tree, kernel, allowed):
    tree.write({"proc/sys/kernel/osrelease": kernel})
    tree.run("install")
    lines = tree.files()[UNIT].removeprefix(template()).splitlines()
    assert ("CapabilityBoundingSet=CAP_SYS_NICE" in lines) == allowed
    assert ("SystemCallFilter=sched_setaffinity" in lines) == allowed


def test_it_starts_before_k3s(tree):
    tree.write({"etc/systemd/system/k3s-agent.service": "ExecStart=/bin/k3s agent"})
    tree.run("install")
    assert tree.files()[UNIT].endswith("[Unit]\nBefore=k3s-agent.service\n")


@pytest.mark.parametrize(("config", "opened"), [("", True), ("reservedSystemCPUs: 0,4", False)])
def test_kubelets_real_config_is_in_view_if_the_daemon_needs_it(tree, config, opened):
    tree.write({"proc/9/cmdline": "kubelet\0--config=/home/k.yaml\0", "home/k.yaml": "a: 1"})
    tree.write({CONFIG: config})
    tree.run("install")
    assert ("ProtectHome=read-only" in tree.files()[UNIT].splitlines()) == opened
