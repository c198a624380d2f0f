import json

import pytest

from nri_plugin.errors import UserError
from nri_plugin.simulation.machine_file import bundled_machines, load_machine, machine_json
from nri_plugin.topology.cpuset import CpuSet
from nri_plugin.topology.machine import Cpu, Machine, NumaNode


def saved(tmp_path, content):
    path = tmp_path / "machine.json"
    path.write_text(json.dumps(content))
    return str(path)


@pytest.mark.parametrize("name", bundled_machines())
def test_bundled_machines_survive_saving(name, tmp_path):
    machine = load_machine(name)
    content = machine_json(machine)
    again = load_machine(saved(tmp_path, content))
    assert (again.name, again.cpus, again.numa) == (name, machine.cpus, machine.numa)
    assert set(content) == {"name", "cpus", "numa"}
    assert set(content["cpus"][0]) == {"cpu", "core", "l3", "numa", "socket"}
    assert set(content["numa"][0]) == {"id", "memory_bytes", "distances"}
    assert len({cpu["core"] for cpu in content["cpus"]}) == len(machine.cores)


def test_core_ids_repeat_between_sockets():
    assert load_machine("xeon-2s-128").cores[32] == CpuSet.of([32, 96])


def test_slow_cores_isolated_cpus_and_huge_pages_survive_saving(tmp_path):
    cpus = [Cpu(0, 0, 0, 7, 0), Cpu(1, 1, 0, 7, 0, slow=True)]
    machine = Machine("m", cpus, [NumaNode(7, 1 << 30, {7: 10}, {2 << 20: 3})], CpuSet.of([1]))
    again = load_machine(saved(tmp_path, machine_json(machine)))
    assert (again.cpus, again.numa, again.isolated) == (machine.cpus, machine.numa, CpuSet.of([1]))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda m: m["cpus"].clear(), "length >= 1"),
        (lambda m: m["cpus"][1].update(cpu=0), "a CPU is listed twice"),
        (lambda m: m["cpus"][1].update(cpu=10**9), r"< 8192|<= 8191"),
        (lambda m: m["cpus"][1].update(numa=5), "node 5 has CPUs"),
        (lambda m: m["cpus"][1].pop("l3"), "missing required field `l3`"),
        (lambda m: m["numa"][1].update(id=0), "node is listed twice"),
        (lambda m: m["numa"][1]["distances"].pop(), "one distance for each"),
        (lambda m: m.update(isolated="x"), "'x' is not a number"),
    ],
)
def test_a_bad_file_is_refused(damage, message, tmp_path):
    content = machine_json(load_machine("small-2s-12"))
    damage(content)
    with pytest.raises(UserError, match=message):
        load_machine(saved(tmp_path, content))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_with_quoted_numbers_reads_alike(encoding, tmp_path):
    machine = load_machine("small-2s-12")
    text = json.dumps(machine_json(machine)).replace('"socket": 1', '"socket": "1"')
    (tmp_path / "m.json").write_text(text, encoding)
    assert load_machine(str(tmp_path / "m.json")).cpus == machine.cpus


def test_endless_nesting_is_refused(tmp_path):
    (tmp_path / "m.json").write_text("[" * 1_000_000)
    with pytest.raises(UserError, match="does not describe a machine"):
        load_machine(str(tmp_path / "m.json"))


def test_a_name_too_long_for_a_file_is_refused():
    with pytest.raises(UserError, match="too long"):
        load_machine("x" * 300)


def test_a_misspelt_name_gets_a_suggestion():
    with pytest.raises(UserError, match="did you mean 'xeon-2s-128'"):
        load_machine("xeon-2s-127")
