import fcntl
import os
import socket
from contextlib import ExitStack, contextmanager

import pytest

from nri_plugin.cli import uninstall
from nri_plugin.errors import UserError
from nri_plugin.host.discovery.files import HostFiles
from nri_plugin.setup import steps
from nri_plugin.setup.service_unit import template
from tests.setup.support import CONFIG, KUBELET, LINK, SCRIPT, UNIT

SYSTEMCTL = """#!/bin/sh
case "$*" in
show*LoadState*) [ -e {unit} ] && echo loaded || echo not-found ;;
show*NeedDaemonReload*) case " $STALE " in *" $5 "*) echo yes ;; *) echo no ;; esac ;;
*) echo "$*" >>{calls}; [ "$1" != "$BROKEN" ] ;;
esac
"""
ACTIVE = {"connected": True, "runtime": "containerd 2.1.4"}


@pytest.fixture
def systemctl(tree, tmp_path, monkeypatch):
    """Takes the tree for a running system, whose only program is a `systemctl` that keeps notes."""
    tree.write({"run/systemd/system/x": ""})
    script = tmp_path / "systemctl"
    script.write_text(SYSTEMCTL.format(unit=tree.root / UNIT, calls=tmp_path / "calls"))
    script.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(HostFiles, "is_live", True)
    monkeypatch.setattr(os, "geteuid", lambda: 0)
    with socket.socket(socket.AF_UNIX) as private:
        private.bind(str(tree.root / "run/systemd/private"))
        private.listen(16)
        yield lambda: (tmp_path / "calls").read_text().splitlines()


def answers(monkeypatch, *statuses):
    """The daemon gives these, and is then down."""
    left = list(statuses)

    def ask(*_):
        if not left:
            raise UserError("down")
        return left.pop(0)

    monkeypatch.setattr(steps, "ask", ask)


def test_install_adds_three_files_and_uninstall_takes_them_away(tree):
    before = tree.files()
    assert tree.run("install").exit_code == 0
    after = tree.files()
    assert after == before | {CONFIG: after[CONFIG], UNIT: template(), LINK: True}
    assert os.readlink(tree.root / LINK) == SCRIPT

    tree.write({"var/lib/nri-cpuset/history": "", "run/nri-cpuset/notes": ""})
    result = tree.run("uninstall")
    assert "reservedSystemCPUs: 0,4" in result.output
    assert tree.files() == before
    assert not (tree.root / "etc/nri-cpuset").exists()
    assert tree.run("uninstall").exit_code == 0


def test_under_the_static_policy_it_installs_and_prints_the_change(tree):
    tree.write({KUBELET: "cpuManagerPolicy: static"})
    result = tree.run("install")
    assert result.exit_code == 3
    assert "rm -f /var/lib/kubelet/cpu_manager_state" in result.output
    assert tree.files()[KUBELET] == "cpuManagerPolicy: static"


def test_an_upgrade_keeps_the_config_and_follows_the_installation(tree, installed_at):
    tree.run("install")
    tree.write({CONFIG: "reservedSystemCPUs: 0,4  # mine"})
    before = tree.files()
    assert "- " not in tree.run("install").output
    assert tree.files() == before

    installed_at("/srv/my 100%/nri-cpuset")
    tree.run("install")
    assert "ExecStart='/srv/my 100%%/nri-cpuset' run\n" in tree.files()[UNIT]
    assert os.readlink(tree.root / LINK) == "/srv/my 100%/nri-cpuset"
    assert "Left" in tree.run("uninstall").output
    assert tree.files().keys() & {CONFIG, UNIT, LINK} == {CONFIG}


def test_a_dry_run_shows_the_files_and_changes_nothing(tree):
    before = tree.files()
    output = tree.run("install", "--dry-run").output
    assert f"ExecStart={SCRIPT} run" in output
    assert "    reservedSystemCPUs: 0,4" in output
    assert tree.files() == before
    tree.run("install")
    before = tree.files()
    assert "Would remove" in tree.run("uninstall", "--dry-run").output
    assert tree.files() == before


def test_nothing_is_written_on_a_node_where_it_cannot_work(tree):
    tree.runtime.close()
    before = tree.files()
    result = tree.run("install")
    assert result.exit_code == 1
    assert "first fix what failed above: nri" in result.output
    assert tree.files() == before


@pytest.mark.parametrize(
    ("state_dir", "run_dir", "left"),
    [
        pytest.param("a/nri-cpuset", "a/nri-cpuset", False, id="one directory for both"),
        pytest.param("a/nri-cpuset/nri-cpuset", "a/nri-cpuset", False, id="one inside the other"),
        pytest.param("etc/nri-cpuset", "run/nri-cpuset", True, id="it holds the user's config"),
        pytest.param("opt/nri-cpuset", "run/nri-cpuset", True, id="it holds the program"),
        pytest.param("link/nri-cpuset", "run/nri-cpuset", True, id="it is a link"),
    ],
)
def test_which_directories_uninstall_removes(tree, installed_at, state_dir, run_dir, left):
    installed_at(f"{tree.root}{SCRIPT}")
    tree.write({CONFIG: "", "link/target/x": ""})
    (tree.root / "link/nri-cpuset").symlink_to("target")
    tree.write({f"{state_dir}/history.db": ""})
    tree.config = tree.root / CONFIG
    tree.configure(
        f"reservedSystemCPUs: 0,4\nstateDir: {tree.root / state_dir}\nrunDir: {tree.root / run_dir}"
    )
    assert tree.run("install").exit_code == 0
    result = tree.run("uninstall")
    assert result.exit_code == 0
    assert tree.files().keys() & {CONFIG, UNIT} == {CONFIG}
    assert (tree.root / state_dir).exists() == left
    assert (f"Left {tree.root / state_dir}," in result.output) == left


def test_the_target_of_a_linked_default_directory_is_left(tree):
    tree.write({"data/nri-cpuset/precious": "x", "var/lib/x": ""})
    (tree.root / "var/lib/nri-cpuset").symlink_to("/data/nri-cpuset")
    assert tree.run("uninstall").exit_code == 0
    assert "data/nri-cpuset/precious" in tree.files()


def test_files_that_may_be_others_are_left(tree):
    tree.config = tree.root / "own.yaml"
    tree.configure(f"reservedSystemCPUs: 0,4\nstateDir: {tree.root}/data")
    tree.write({LINK: "a wrapper", "data/precious": "x"})
    before = tree.files()
    tree.run("install")
    assert " run --config /own.yaml\n" in tree.files()[UNIT]
    assert "ReadWritePaths=-/data\n" in tree.files()[UNIT]
    tree.run("uninstall")
    assert tree.files() == before


def test_exclusive_containers_need_a_drain_or_force(tree, monkeypatch):
    monkeypatch.setattr(uninstall, "exclusive_containers", lambda _: ["ns/db/\x1b[2J"])
    tree.run("install")
    result = tree.run("uninstall")
    assert result.exit_code == 1
    assert "ns/db/\\x1b[2J\nDrain the node" in result.output
    assert UNIT in tree.files()
    assert tree.run("uninstall", "--force").exit_code == 0
    assert UNIT not in tree.files()


def test_the_service_is_started_awaited_and_stopped(tree, systemctl, monkeypatch):
    answers(monkeypatch, {"connected": False}, ACTIVE)
    assert "registered with containerd 2.1.4" in tree.run("install").output
    calls_at_release = []
    monkeypatch.setattr(steps, "release_all", lambda _: calls_at_release.extend(systemctl()))
    assert tree.run("uninstall").exit_code == 0
    assert (
        calls_at_release
        == systemctl()
        == [
            "enable --no-reload nri-cpuset.service",
            "restart nri-cpuset.service",
            "stop nri-cpuset.service",
            "disable --no-reload nri-cpuset.service",
        ]
    )


@pytest.mark.parametrize(
    ("script", "stale", "reloads"),
    [
        pytest.param(SCRIPT, "", False, id="the unit is unchanged"),
        pytest.param("/srv/nri-cpuset", "", True, id="the unit changes"),
        pytest.param(SCRIPT, "nri-cpuset.service", True, id="systemd has an older copy"),
        pytest.param(SCRIPT, "nri-cpuset.service -.slice", False, id="it says so of all units"),
    ],
)
def test_an_upgrade_reloads_systemd_only_if_it_must_and_says_so_first(
    tree, systemctl, monkeypatch, installed_at, script, stale, reloads
):
    answers(monkeypatch, ACTIVE, ACTIVE)
    tree.run("install")
    installed_at(script)
    monkeypatch.setenv("STALE", stale)
    assert ("OCI hook" in tree.run("install", "--dry-run").output) == reloads
    before_any_step = tree.run("install").output.partition("\n- ")[0]
    assert ("OCI hook" in before_any_step) == ("daemon-reload" in systemctl()) == reloads


@pytest.mark.parametrize(
    ("files", "status", "words"),
    [
        ({}, 0, "Installed. "),
        ({"var/lib/kubelet/cpu_manager_state": '{"policyName":"static"}'}, 3, "but standing by"),
        ({"run/kubevirt/x": ""}, 4, "Still to fix, as shown above: kubevirt"),
    ],
)
def test_the_exit_status_agrees_with_the_output(tree, systemctl, monkeypatch, files, status, words):
    tree.write(files)
    answers(monkeypatch, ACTIVE | {"standby": status == 3})
    assert tree.run("install", "--dry-run").exit_code == status
    result = tree.run("install")
    assert (result.exit_code, "FAIL" in result.output) == (status, bool(status))
    assert words in result.output


@pytest.mark.parametrize(("broken", "message"), [("restart", "failed"), ("", "not registered")])
def test_a_service_that_does_not_come_up_is_an_error(tree, systemctl, monkeypatch, broken, message):
    monkeypatch.setenv("BROKEN", broken)
    monkeypatch.setattr(steps, "REGISTRATION_SECONDS", 0.01)
    result = tree.run("install")
    assert result.exit_code == 1
    assert message in result.output
    assert "journalctl" in result.output


@contextmanager
def locked(directory):
    """Hold a directory as the chart's supervisor holds `stateDir`, and its daemon `runDir`."""
    directory.mkdir(parents=True, exist_ok=True)
    descriptor = os.open(directory, os.O_RDONLY)
    fcntl.flock(descriptor, fcntl.LOCK_SH)
    try:
        yield
    finally:
        os.close(descriptor)


def test_uninstall_leaves_settings_and_state_to_the_charts_pod(tree, monkeypatch):
    tree.write({"var/lib/nri-cpuset/history": "", "run/nri-cpuset/notes": ""})
    before = tree.files()
    assert tree.run("install").exit_code == 0
    answers(monkeypatch, ACTIVE)
    monkeypatch.setattr(uninstall, "exclusive_containers", lambda _: ["default/db/app"])
    with locked(tree.root / "var/lib/nri-cpuset"):
        result = tree.run("uninstall")
    assert result.exit_code == 0, result.output
    assert "the chart's pod" in result.output
    assert tree.files() == before


def test_install_starts_the_service_once_the_charts_pod_has_made_way(tree, systemctl, monkeypatch):
    answers(monkeypatch, ACTIVE)
    with locked(tree.root / "var/lib/nri-cpuset"), ExitStack() as its_daemon:
        its_daemon.enter_context(locked(tree.root / "run/nri-cpuset"))
        calls_meanwhile = []

        def make_way(_seconds):
            calls_meanwhile.extend(systemctl())
            its_daemon.close()

        monkeypatch.setattr(steps.time, "sleep", make_way)
        assert tree.run("install").exit_code == 0
    assert calls_meanwhile == ["enable --no-reload nri-cpuset.service"]
    assert systemctl()[-1] == "restart nri-cpuset.service"


def test_nothing_is_given_back_under_a_running_daemon(tree, monkeypatch):
    answers(monkeypatch, {"connected": True})
    assert "still running" in tree.run("uninstall").output


@pytest.mark.parametrize("command", ["install", "uninstall"])
def test_it_needs_root(tree, systemctl, monkeypatch, command):
    monkeypatch.setattr(os, "geteuid", lambda: 1000)
    assert "needs root" in tree.run(command).output
