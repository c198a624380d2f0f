import json
import subprocess
from pathlib import Path

import pytest

from nri_plugin.cli.drawing.cpumap import cpu_map
from nri_plugin.errors import UserError
from nri_plugin.host.sysfs import fingerprint, read_machine
from nri_plugin.simulation.machine_file import load_machine, machine_json
from tests.trees import CPU, NODE, eight_cpus, write_tree

CAPTURES = Path(__file__).parents[3] / "shared/data/sysfs"
EXPECTED = json.loads((CAPTURES / "expected.json").read_text()) if CAPTURES.exists() else {}
SLOW = {"intel-hybrid-16": "8-15", "arm-gb10-biglittle-20": "0-4,10-14"}
ISOLATED = {"intel-2s-snc2-pmem-isolated-112": "4-7,60-63"}
PAGES = "hugepages/hugepages-2048kB/nr_hugepages"


@pytest.mark.parametrize("name", EXPECTED)
def test_real_machines(name, tmp_path):
    archive = CAPTURES / f"{name}.tar.xz"
    subprocess.run(["tar", "xf", archive, "-C", tmp_path, "--exclude=*_map"], check=True)
    machine, expected = read_machine(tmp_path), EXPECTED[name]
    assert str(machine.online) == expected["online"]
    assert len(machine.sockets) == expected["sockets"]
    assert len(machine.cpus_by_node) == (expected["numa_nodes_with_cpus"] or 1)
    assert len(machine.l3s) == (expected["l3_groups"] or expected["sockets"])
    assert len(machine.cores) == expected["cores"]
    assert (str(machine.slow), str(machine.isolated)) == (
        SLOW.get(name, ""),
        ISOLATED.get(name, ""),
    )

    (tmp_path / "saved.json").write_text(json.dumps(machine_json(machine)))
    again = load_machine(str(tmp_path / "saved.json"))
    assert (again.cpus, again.numa) == (machine.cpus, machine.numa)
    picture = cpu_map(machine, reserved=machine.online, width=80).plain
    assert picture.count("#") == len(machine.cpus) + 1
    assert max(map(len, picture.splitlines())) <= 80


def each_cpu(name, values):
    return {f"{CPU}/cpu{cpu}/{name}": str(value) for cpu, value in enumerate(values)}


@pytest.mark.parametrize(
    ("files", "level", "groups"),
    [
        pytest.param({}, "cores", {0: "0", 1: "1", 2: "2", 3: "3"}, id="a CPU alone is a core"),
        pytest.param({}, "cpus_by_node", {0: "0-3"}, id="without nodes there is one"),
        pytest.param(
            each_cpu("topology/core_id", "0000") | each_cpu("topology/physical_package_id", "0101"),
            "cores",
            {0: "0,2", 1: "1,3"},
            id="without lists, core ids count within a socket",
        ),
        pytest.param(
            each_cpu("topology/core_cpus_list", ["0-1,9", "0-1,9", "2-3", "2-3"]),
            "cores",
            {0: "0-1", 2: "2-3"},
            id="offline siblings are left out",
        ),
        pytest.param(
            each_cpu("topology/physical_package_id", "8833"),
            "l3s",
            {3: "2-3", 8: "0-1"},
            id="the socket stands in for the L3, with the kernel's id",
        ),
        pytest.param(
            each_cpu("cache/index3/shared_cpu_list", ["0-1", "0-1", "2-3", "2-3"])
            | each_cpu("cache/index3/id", "5522"),
            "l3s",
            {2: "2-3", 5: "0-1"},
            id="L3s keep the kernel's ids",
        ),
        pytest.param(
            each_cpu("cache/index2/shared_cpu_list", ["0-1", "0-1", "2-3", "2-3"])
            | each_cpu("cache/index2/level", "3333")
            | each_cpu("cache/index2/id", "0000"),
            "l3s",
            {0: "0-1", 1: "2-3"},
            id="an L3 is known by its level, and repeated ids are replaced",
        ),
        pytest.param(
            each_cpu("topology/physical_package_id", "0011")
            | {f"{NODE}/node0/cpulist": "0-1", f"{NODE}/node4/cpulist": "2"},
            "cpus_by_node",
            {0: "0-1", 4: "2-3"},
            id="a CPU in no node joins its socket's",
        ),
    ],
)
def test_trees_with_few_files(files, level, groups, tmp_path):
    machine = read_machine(write_tree(tmp_path, {f"{CPU}/online": "0-3"} | files))
    assert {key: str(cpus) for key, cpus in getattr(machine, level).items()} == groups


def test_a_distance_row_is_by_position_not_by_id(tmp_path):
    files = {f"{NODE}/node2/distance": "10 31", f"{NODE}/node10/distance": "32 10"}
    machine = read_machine(write_tree(tmp_path, files | {f"{CPU}/online": "0"}))
    assert machine.numa[10].distances == {2: 32, 10: 10}


def test_without_nodes_memory_is_the_whole_machines(tmp_path):
    files = {"proc/meminfo": "MemTotal: 8192 kB", f"sys/kernel/mm/{PAGES}": "2"}
    node = read_machine(write_tree(tmp_path, files | {f"{CPU}/online": "0"})).numa[0]
    assert (node.memory_bytes, node.hugepages) == (8 << 20, {2 << 20: 2})


def test_a_tree_without_cpus_is_an_error(tmp_path):
    with pytest.raises(UserError, match="no online CPUs"):
        read_machine(tmp_path)


@pytest.mark.parametrize(
    ("change", "noticed"),
    [
        pytest.param({f"{CPU}/online": "0-6"}, True, id="a CPU goes offline"),
        pytest.param({f"{NODE}/node1/{PAGES}": "4"}, True, id="huge pages are added"),
        pytest.param({f"{NODE}/node1/meminfo": "MemFree: 1 kB"}, False, id="memory is used"),
    ],
)
def test_fingerprint(change, noticed, tmp_path):
    before = fingerprint(write_tree(tmp_path, eight_cpus()))
    assert (fingerprint(write_tree(tmp_path, change)) != before) == noticed
