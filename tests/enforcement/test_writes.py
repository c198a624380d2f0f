from nri_plugin.allocation.settings import Setting
from nri_plugin.enforcement.writes import Writes
from tests.allocation.world import cpus


def batches(writes, needs_call):
    while writes.due:
        yield list(writes.take(writes.next_due(8, needs_call), lambda _: True))


def test_cgroups_that_give_cpus_up_go_first_and_those_that_only_take_them_last():
    writes, wanted = Writes(), {"takes": "0-3", "swaps": "1-2", "gives": "0"}
    for path, new in wanted.items():
        writes.applied[path] = Setting(cpus("0-1"))
        writes.want(path, Setting(cpus(new)))
    assert list(batches(writes, bool)) == [["gives", "swaps", "takes"]]


def test_files_ride_along_with_eight_calls_and_no_batch_looks_at_the_whole_queue():
    writes, looked_at = Writes(), []
    for number in range(1600):
        writes.want(f"{number}.{'slice' if number % 2 else 'scope'}", Setting(cpus("0")))
    sent = list(batches(writes, lambda path: looked_at.append(path) or path.endswith(".slice")))
    assert [sum(path.endswith(".slice") for path in batch) for batch in sent] == [8] * 100
    assert len(looked_at) < 2 * 1600
