import pytest

from nri_plugin.cli.drawing.cpumap import cpu_map, holder_symbol
from nri_plugin.simulation.machine_file import bundled_machines, load_machine
from nri_plugin.topology.cpuset import CpuSet

cpus = CpuSet.parse
SMALL = load_machine("small-2s-12")


def test_the_picture():
    picture = cpu_map(
        SMALL,
        [cpus("2,8"), cpus("1,7")],
        reserved=cpus("0"),
        isolated=cpus("5,11"),
        idle=cpus("7"),
        width=80,
    )
    assert picture.plain.splitlines() == [
        "Socket  Node  L3  Cores     CPUs",
        "0       0     0   #. AA ..  0,2,4,6,8,10",
        "1       1     1   B- .. ~~  1,3,5,7,9,11",
        "",
        "Each character is a CPU; the threads of a core touch.",
        ". shared   ~ isolated   # reserved   - kept idle",
    ]


@pytest.mark.parametrize("width", [60, 80, 200])
@pytest.mark.parametrize("name", bundled_machines())
def test_every_cpu_is_drawn_once_within_the_width(name, width):
    machine = load_machine(name)
    picture = cpu_map(machine, [cpus("1")], reserved=machine.online, width=width).plain
    assert picture.split("\n\n")[0].count("#") == len(machine.cpus) - 1
    assert max(map(len, picture.splitlines())) <= width


def test_an_overlap_stands_out():
    picture = cpu_map(SMALL, [cpus("0,6"), cpus("6")], width=80).plain
    assert "A! .. .." in picture
    assert "! held twice" in picture


def test_holders_differ_even_after_the_letters_run_out():
    assert len({holder_symbol(index).markup for index in range(300)}) == 300
