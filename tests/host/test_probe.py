import itertools
import shutil
from types import SimpleNamespace

import pytest

from nri_plugin.allocation.state import Container
from nri_plugin.allocation.workload import ContainerSpec, Phase, Size
from nri_plugin.config.paths import HostPaths
from nri_plugin.host.probe import SCAN_SECONDS, HostProbe
from tests.trees import write_tree

CGROUP = "sys/fs/cgroup/pod/app"


@pytest.fixture
def probe(tmp_path):
    return HostProbe(HostPaths(tmp_path), tmp_path)


@pytest.fixture
def container():
    return ContainerSpec("id", "app", Size(), cgroup="pod/app", phase=Phase.RUNNING)


@pytest.mark.parametrize(
    ("populated", "exited"),
    [
        pytest.param([1, 1], False, id="it runs"),
        pytest.param([1, 0], True, id="its cgroup has emptied"),
        pytest.param([0, None], True, id="its cgroup has gone"),
        pytest.param([0, 0], False, id="one that was always empty says nothing"),
        pytest.param([None, None], False, id="nor does one that was never there"),
    ],
)
def test_has_exited(tmp_path, probe, container, populated, exited):
    verdicts, live = [], Container(None, container, None)
    for state in populated:
        shutil.rmtree(tmp_path / CGROUP, ignore_errors=True)
        if state is not None:
            write_tree(tmp_path, {f"{CGROUP}/cgroup.events": f"populated {state}\n"})
        verdicts.append(probe.has_exited(live))
    assert verdicts == [False, exited]


def test_masks_come_from_sub_cgroups_too_and_threads_may_have_ended(tmp_path, probe, container):
    files = {f"{CGROUP}/cgroup.threads": "1\n2\n3\n", f"{CGROUP}/workers/cgroup.threads": "4\n"}
    for thread, allowed in {1: "2-5", 2: "2-5", 4: "3"}.items():
        files[f"proc/{thread}/status"] = f"Name:\tapp\nCpus_allowed_list:\t{allowed}\n"
    write_tree(tmp_path, files)
    assert list(map(str, probe.pinned_masks(container))) == ["2-5", "3"]


def test_scans_for_one_reply_share_one_time_limit(tmp_path, monkeypatch, probe, container):
    threads = "\n".join(map(str, range(1000)))
    write_tree(tmp_path, {f"{CGROUP}/cgroup.threads": threads})
    clock = itertools.count(step=0.001)
    for module in ("nri_plugin.host.probe", "nri_plugin.host.cgroups"):
        monkeypatch.setattr(f"{module}.time", SimpleNamespace(monotonic=clock.__next__))
    with probe.one_time_limit():
        for _ in range(10):
            probe.pinned_masks(container)
    assert SCAN_SECONDS / 2 < next(clock) < SCAN_SECONDS * 1.1
