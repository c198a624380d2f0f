"""The picture of a machine: a row for each L3, a word for each core, a character for each CPU."""

from __future__ import annotations

import math
import string
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import groupby

from rich.text import Text

from nri_plugin.topology.cpuset import EMPTY, CpuSet
from nri_plugin.topology.machine import Cpu, Machine

_LETTERS = string.ascii_uppercase + string.ascii_lowercase + string.digits
# Red is kept for faults. No two holders look alike until letters and colours both come round.
_COLOURS = ("green", "cyan", "magenta", "yellow", "blue")
_SHARED = Text(".", "dim")
_HEADINGS = ("Socket", "Node", "L3")
_GAP = "  "
_ROOM_FOR_NUMBERS = 13


def holder_symbol(index: int) -> Text:
    """Return the symbol by which the map shows `holders[index]`."""
    return Text(_LETTERS[index % len(_LETTERS)], f"bold {_COLOURS[index % len(_COLOURS)]}")


def cpu_map(
    machine: Machine,
    holders: Sequence[CpuSet] = (),
    *,
    reserved: CpuSet = EMPTY,
    isolated: CpuSet = EMPTY,
    idle: CpuSet = EMPTY,
    width: int,
) -> Text:
    """Draw the map and its legend, which leaves naming the holders to a table beside it."""
    held = overlap = EMPTY
    for cpus in holders:
        overlap |= held & cpus
        held |= cpus
    shared = machine.online - held - reserved - isolated - idle
    # Later layers paint over earlier ones.
    layers = [
        (_SHARED, "shared" if holders or reserved or isolated else "", shared),
        (Text("~", "dim"), "isolated", isolated - held - reserved - idle),
        (Text("#", "bold"), "reserved", reserved),
        *((holder_symbol(index), "", cpus) for index, cpus in enumerate(holders)),
        (Text("-", "dim"), "kept idle", idle),
        (Text("!", "bold reverse red"), "held twice", overlap),
    ]
    symbols = {cpu: symbol for symbol, _, cpus in layers for cpu in cpus}

    legend = [
        Text.assemble(symbol, " ", name)
        for symbol, name, cpus in layers
        if name and cpus & machine.online
    ]
    key = Text("Each character is a CPU; the threads of a core touch.", "dim")
    lines = [*_rows(machine, symbols, width), Text(), *_flowed([key], width)]
    return Text("\n").join([*lines, *_flowed(legend, width)])


def _place(cpu: Cpu) -> tuple[int, int, int, bool]:
    return cpu.socket, cpu.numa, cpu.l3, cpu.slow


def _rows(machine: Machine, symbols: Mapping[int, Text], width: int) -> Iterator[Text]:
    ordered = sorted(machine.cpus.values(), key=lambda cpu: (_place(cpu), cpu.core))
    blocks = {
        place: [[cpu.id for cpu in core] for _, core in groupby(cpus, lambda cpu: cpu.core)]
        for place, cpus in groupby(ordered, _place)
    }
    columns = [
        max(len(heading), len(str(max(level))))
        for heading, level in zip(
            _HEADINGS, (machine.sockets, machine.cpus_by_node, machine.l3s), strict=True
        )
    ]

    def margin(labels: Iterable[object]) -> str:
        return "".join(f"{each:<{n}}{_GAP}" for each, n in zip(labels, columns, strict=True))

    left = len(margin(_HEADINGS))
    pitch = machine.threads_per_core + 1
    most = max(map(len, blocks.values()))
    fit = max((width - left - _ROOM_FOR_NUMBERS - 1) // pitch, 1)
    per_row = math.ceil(most / math.ceil(most / fit))
    span = max(per_row * pitch - 1, len("Cores"))

    yield Text(f"{margin(_HEADINGS)}{'Cores':<{span}}{_GAP}CPUs", "bold")
    above: tuple[int, ...] = ()
    for (*ids, slow), cores in blocks.items():
        for start in range(0, len(cores), per_row):
            row = cores[start : start + per_row]
            line = Text(
                margin("" if above[: n + 1] == tuple(ids[: n + 1]) else ids[n] for n in range(3))
            )
            above = tuple(ids)
            for core in row:
                for cpu in core:
                    line.append_text(symbols[cpu])
                line.append(" " * (pitch - len(core)))
            line.align("left", left + span)
            note = " slow" if slow else ""
            room = width - left - span - len(_GAP) - len(note)
            yield line + Text(_GAP + _numbers(row, room) + note, "dim")


def _numbers(cores: list[list[int]], room: int) -> str:
    """Write a cpulist in `room` characters: whole, or as `0,2..14` for even steps, or cut."""
    text = str(CpuSet.of(cpu for core in cores for cpu in core))
    if len(text) > room and len(cores) > 3 and len(set(map(len, cores))) == 1:
        threads = list(zip(*cores, strict=True))
        if all(each == _stepped(each) for each in threads):
            text = min(text, ",".join(f"{t[0]},{t[1]}..{t[-1]}" for t in threads), key=len)
    return text if len(text) <= room else text[: max(room - 3, 0)].rpartition(",")[0] + ",..."


def _stepped(numbers: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(range(numbers[0], numbers[-1] + 1, numbers[1] - numbers[0]))


def _flowed(items: Iterable[Text], width: int) -> list[Text]:
    lines: list[Text] = []
    for item in items:
        if lines and lines[-1].cell_len + 3 + item.cell_len <= width:
            lines[-1] += Text("   ") + item
        else:
            lines.append(item.copy())
            lines[-1].truncate(width, overflow="ellipsis")
    return lines
