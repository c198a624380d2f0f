"""What `simulate` draws."""

from __future__ import annotations

import textwrap
from collections.abc import Iterator, Mapping, Sequence

from rich.text import Text

from nri_plugin.allocation.workload import Qos
from nri_plugin.cli.drawing import columns, plain_console
from nri_plugin.cli.drawing.cpumap import cpu_map, holder_symbol
from nri_plugin.placement.alignment import alignment
from nri_plugin.simulation.results import (
    Action,
    ContainerResult,
    ScenarioResult,
    ScenarioStep,
    Standing,
)
from nri_plugin.topology.cpuset import CpuSet
from nri_plugin.topology.machine import Machine
from nri_plugin.wording import cpu_request, printable

_SPAN_HEADINGS = {"numa_node": "Nodes", "l3": "L3s", "core": "Cores"}
_RESULT_WIDTH = 56


def draw(name: str, outcomes: Sequence[ScenarioResult]) -> None:
    """Print one outcome with its steps, or several with a comparison."""
    console = plain_console()
    for outcome in outcomes:
        rules = outcome.rules
        console.print(
            f"{printable(name)}: {len(rules.machine.cpus)} CPUs, {rules.policy.strategy} placement",
            style="bold",
            end="\n\n",
        )
        if len(outcomes) == 1:
            steps = columns(("Step", "Pod", "Result"), _steps(outcome.steps))
            console.print(steps, end="\n\n", soft_wrap=True)
        console.print(_map(outcome, console.width), end="\n\n")
        console.print(_containers(outcome), soft_wrap=True)
        console.print(f"\nShared pool: {outcome.shared}")
        problems = {(each.pod, each.problem): None for each in outcome.containers if each.problem}
        for pod, problem in problems:
            console.print(f"{_short(pod)}: {printable(problem)}", style="red", soft_wrap=True)
        if len(outcomes) > 1:
            console.print()
    if len(outcomes) > 1:
        console.print(_comparison(outcomes))


def draw_several(
    machine: str, nodes: Mapping[str, ScenarioResult], unscheduled: Mapping[str, str]
) -> None:
    """Print each node that was given a pod, and then the pods that fit none."""
    console = plain_console()
    for name, outcome in nodes.items():
        if outcome.steps:
            draw(f"{name}, {machine}", [outcome])
            console.print()
    if idle := [name for name, outcome in nodes.items() if not outcome.steps]:
        console.print(f"No pods: {', '.join(idle)}")
    for pod, why in unscheduled.items():
        console.print(f"{_short(pod)} fits no node. {printable(why)}", style="red", soft_wrap=True)


def _short(name: str) -> str:
    return printable(name.removeprefix("default/"))


def _steps(steps: Sequence[ScenarioStep]) -> Iterator[tuple[str, str, str]]:
    for step in steps:
        if step.action is Action.DELETE:
            freed = CpuSet.union(each.cpus for each in _exclusive(step.containers))
            results = [f"frees {freed}" if freed else "gone" if step.containers else "no such pod"]
        else:
            results = [f"{each.name}: {_brief(each)}" for each in step.containers]
        action, pod = str(step.action), _short(step.pod)
        for result in map(printable, results):
            # A cpulist is one word, and stays whole.
            for line in textwrap.wrap(
                result, _RESULT_WIDTH, break_long_words=False, break_on_hyphens=False
            ):
                yield action, pod, line
                action = pod = ""


def _brief(result: ContainerResult) -> str:
    if result.standing is Standing.FINISHED:
        return f"ran on {result.cpus or 'the shared pool'}"
    if result.standing is Standing.REFUSED:
        return f"refused ({result.problem})"
    where = str(result.cpus) if result.standing is Standing.EXCLUSIVE else result.standing
    if result.standing is Standing.SHARED and result.qos is not Qos.GUARANTEED:
        where = f"shared, as its pod is {result.qos}"
    return f"{where}, not resized ({result.problem})" if result.cpus and result.problem else where


def _map(outcome: ScenarioResult, width: int) -> Text:
    rules, holders = outcome.rules, _exclusive(outcome.containers)
    used = CpuSet.union([outcome.shared, rules.reserved, *(each.cpus for each in holders)])
    return cpu_map(
        rules.machine,
        [each.cpus for each in holders],
        reserved=rules.reserved,
        isolated=rules.isolated,
        idle=rules.machine.online - used - rules.isolated,
        width=width,
    )


def _containers(outcome: ScenarioResult) -> Text:
    rows: list[Sequence[str | Text]] = []
    symbols = map(holder_symbol, range(len(outcome.containers)))
    for each in outcome.containers:
        about = _short(f"{each.pod}/{each.name}"), cpu_request(each.millicpus)
        if each.standing is Standing.EXCLUSIVE:
            span = map(str, _span(outcome.rules.machine, each.cpus))
            rows.append((next(symbols), *about, str(each.cpus), *span))
        else:
            standing = Text(each.standing, "dim" if each.cpus else "red")
            rows.append(("", *about, standing, *("" for _ in _SPAN_HEADINGS)))
    return columns(("", "Container", "Size", "CPUs", *_SPAN_HEADINGS.values()), rows)


def _comparison(outcomes: Sequence[ScenarioResult]) -> Text:
    rows = []
    for outcome in outcomes:
        holders = _exclusive(outcome.containers)
        spans = [_span(outcome.rules.machine, each.cpus) for each in holders]
        refused = sum(each.standing is Standing.REFUSED for each in outcome.containers)
        totals = (sum(span[level] for span in spans) for level in range(len(_SPAN_HEADINGS)))
        rows.append((outcome.rules.policy.strategy, *map(str, (len(holders), refused, *totals))))
    spanned = (f"{heading} spanned" for heading in _SPAN_HEADINGS.values())
    return columns(("Placement", "Exclusive", "Refused", *spanned), rows)


def _exclusive(results: Sequence[ContainerResult]) -> list[ContainerResult]:
    return [each for each in results if each.standing is Standing.EXCLUSIVE]


def _span(machine: Machine, cpus: CpuSet) -> tuple[int, ...]:
    """Count the NUMA nodes, L3 caches and cores that `cpus` touch."""
    spans = alignment(machine, cpus)
    return tuple(spans[level].spans for level in _SPAN_HEADINGS)
