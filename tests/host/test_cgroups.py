import pytest

from nri_plugin.allocation.settings import UNLIMITED, Setting
from nri_plugin.config.paths import HostPaths
from nri_plugin.host.cgroups import Cgroups
from nri_plugin.topology.cpuset import CpuSet
from tests.trees import write_tree


def cgroups_with(root, files):
    write_tree(root / "sys/fs/cgroup", files)
    return Cgroups(HostPaths(root))


def test_the_controller_is_enabled_from_the_top_for_a_cgroup_without_a_cpuset(tmp_path):
    control = "cgroup.subtree_control"
    cgroups = cgroups_with(tmp_path, {control: "cpuset cpu", f"a/{control}": "cpu", "a/b/c/x": ""})
    cgroups.write("a/b/c", Setting(CpuSet.parse("1-3")))
    enabled = [cgroups[path].subtree_control for path in ("", "a", "a/b", "a/b/c")]
    assert enabled == ["cpuset cpu", "+cpuset", "+cpuset", None]
    assert str(cgroups["a/b/c"].cpus) == "1-3"


def test_a_cgroup_that_has_gone_reads_as_none_and_a_write_changes_nothing(tmp_path):
    cgroups = cgroups_with(tmp_path, {"a/cgroup.subtree_control": "cpu"})
    with pytest.raises(FileNotFoundError):
        cgroups.write("a/gone", Setting(CpuSet.parse("1")))
    assert (cgroups["a/gone"].cpus, cgroups["a/gone"].quota) == (None, None)
    assert cgroups["a"].subtree_control == "cpu"


def test_a_shorter_value_leaves_nothing_of_the_longer(tmp_path):
    cgroups = cgroups_with(tmp_path, {"a/cpuset.cpus": "0-7,16-23\n", "a/cpu.max": "200000 100000"})
    cgroups.write("a", Setting(CpuSet.parse("2"), quota=UNLIMITED))
    assert (str(cgroups["a"].cpus), cgroups["a"].quota) == ("2", (UNLIMITED, 100_000))


@pytest.mark.parametrize(
    ("page_bytes", "limit"),
    [
        pytest.param(2 << 20, 4 << 20, id="a number is the limit"),
        pytest.param(1 << 30, 0, id="max is none"),
        pytest.param(64 << 10, 0, id="so is the largest number"),
        pytest.param(32 << 20, 0, id="so is a missing file"),
    ],
)
def test_hugepage_limit(tmp_path, page_bytes, limit):
    limits = {"2MB": str(4 << 20), "1GB": "max", "64KB": "9223372036854771712"}
    cgroups = cgroups_with(tmp_path, {f"a/hugetlb.{size}.max": n for size, n in limits.items()})
    assert cgroups.hugepage_limit("a", page_bytes) == limit
