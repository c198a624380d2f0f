from dataclasses import replace

import pytest

from nri_plugin.errors import UserError
from nri_plugin.simulation import scenario
from nri_plugin.simulation.machine_file import load_machine
from nri_plugin.simulation.manifest import make_pod
from nri_plugin.simulation.results import Action, Standing


def play_queue(pods, deletions):
    """Only the first of `pods` fits at a time. Delete the first few in turn."""
    deleted = [replace(pod, deleted=True) for pod in pods]
    return scenario.play(load_machine("small-2s-12"), {}, pods + deleted[:deletions])


def test_a_queue_of_like_pods_costs_two_tries_a_deletion(monkeypatch):
    monkeypatch.setattr(scenario, "MAX_RETRIES", 2 * 20)
    result = play_queue([make_pod(f"p{n}", 8) for n in range(30)], 20)
    retried = [step.pod for step in result.steps if step.action is Action.RETRY]
    assert retried == [f"default/p{n}" for n in range(1, 21)]
    assert [each.standing for each in result.containers] == [Standing.EXCLUSIVE] + [
        Standing.REFUSED
    ] * 9


def test_a_pod_that_was_skipped_ends_with_todays_reason():
    small, big = make_pod("small", 2), [make_pod(name, 12) for name in "ab"]
    result = scenario.play(
        load_machine("small-2s-12"), {}, [small, *big, replace(small, deleted=True)]
    )
    assert ["available=11" in each.problem for each in result.containers] == [True, True]


def test_endless_retries_are_refused(monkeypatch):
    monkeypatch.setattr(scenario, "MAX_RETRIES", 40)
    with pytest.raises(UserError, match="tried again more than the limit of 40 times"):
        play_queue([make_pod(f"p{n}", 8, memory=n + 1 << 20) for n in range(30)], 20)
