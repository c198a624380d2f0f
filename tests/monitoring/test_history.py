import asyncio
import os
import sqlite3
import time
from contextlib import closing
from pathlib import Path

import pytest

from nri_plugin.allocation.events import Event, Kind
from nri_plugin.monitoring import archive, clock, limits
from nri_plugin.monitoring import history as module
from nri_plugin.monitoring.history import History, Query
from nri_plugin.simulation.manifest import make_pod
from nri_plugin.simulation.waiting import wait_until
from tests.devices.device_tree import until
from tests.monitoring.support import history, series

REFUSED = Event(100, Kind.REFUSED, "NotEnoughCPUs", "ns/db/app", "3 are free")
GOT = Event(100, Kind.ALLOCATED, "Created", "ns/db/app")
GAVE = Event(100, Kind.RELEASED, "Stopped", "ns/db/app")


def run(directory, events=(), **query):
    """One life of the daemon: these events, then a question."""

    async def life():
        kept = History(directory)
        for event in events:
            kept.add(event)
        found = await kept.find(Query(**query))
        await kept.close()
        return found

    return asyncio.run(life())


def everything(directory):
    entries = run(directory).entries
    while page := run(directory, older_than=entries[0].id).entries:
        entries = page + entries
    return entries


def numbered(numbers):
    return [GOT._replace(subject=f"ns/{number}/app") for number in numbers]


def subjects(entries):
    return [each.subject for each in entries]


@pytest.mark.parametrize(
    ("events", "counts"),
    [
        pytest.param([REFUSED, REFUSED], [2], id="identical events fold"),
        pytest.param([REFUSED, REFUSED._replace(message="2")], [1, 1], id="other words are news"),
        pytest.param(
            [REFUSED, REFUSED._replace(message="2", repeats=1)], [2], id="a marked repeat folds"
        ),
        pytest.param(
            [REFUSED, *numbered([1]), REFUSED], [1, 2], id="other containers do not come between"
        ),
        pytest.param([GOT, GAVE, GOT], [1, 1, 1], id="a restart keeps its sequence"),
        pytest.param([REFUSED, REFUSED._replace(time=9000)], [2], id="the date is set forward"),
        pytest.param([REFUSED, REFUSED._replace(time=1)], [2], id="the date is set back"),
    ],
)
def test_folding_is_the_same_in_memory_and_on_disk(tmp_path, events, counts):
    first = run(tmp_path, events).entries
    assert [each.count for each in first] == counts
    assert run(tmp_path).entries == first


def test_the_same_event_after_a_long_silence_is_news_though_the_date_is_set_back(
    tmp_path, monkeypatch
):
    def events():
        yield REFUSED
        later = time.clock_gettime_ns(time.CLOCK_BOOTTIME) + int(module.FOLD_WITHIN_S * 1e9)
        monkeypatch.setattr(time, "clock_gettime_ns", lambda _: later)
        yield REFUSED._replace(time=1)

    assert [each.count for each in run(tmp_path, events()).entries] == [1, 1]


@pytest.mark.parametrize("step_s", [120, -3600])
def test_ids_and_cursors_go_on_across_runs_when_the_date_is_set(tmp_path, monkeypatch, step_s):
    real, cursor, seen = time.time_ns, 0, []
    for turn, step in enumerate([0, step_s, 0]):
        monkeypatch.setattr(time, "time_ns", lambda step=step: real() + step * 10**9)
        found = run(tmp_path, numbered([3 * turn]), after=cursor)
        seen, cursor = seen + found.entries, found.cursor
        run(tmp_path, numbered([3 * turn + 1, 3 * turn + 2]))  # A run that the follower misses.
    seen += run(tmp_path, after=cursor).entries
    assert subjects(seen) == subjects(numbered(range(9)))
    assert seen == everything(tmp_path) == sorted(seen, key=lambda each: each.id)


def test_boots_keep_their_order_and_none_is_new_to_a_later_cursor(tmp_path, monkeypatch):
    monkeypatch.setattr(time, "clock_gettime_ns", lambda _: 10**10)
    for boot in range(8):
        monkeypatch.setattr(clock, "read_text", lambda _, boot=boot: f"boot {boot}")
        cursor = run(tmp_path, numbered([boot])).cursor
        assert run(tmp_path, after=cursor).entries == []
    entries = everything(tmp_path)
    assert subjects(entries) == subjects(numbered(range(8)))
    assert all(float(each.id) == each.id for each in entries)


def test_a_later_page_has_nothing_that_came_after_the_first(tmp_path):
    cursor = run(tmp_path, numbered([0])).cursor
    assert subjects(run(tmp_path, numbered([1]), before=cursor).entries) == subjects(numbered([0]))


def test_an_entry_is_small_whatever_the_event(tmp_path):
    (entry,) = run(tmp_path, [GOT._replace(message="m" * 10**5, why=("w" * 700,) * 999)]).entries
    assert (len(entry.message), len("".join(entry.why))) == (limits.MAX_TEXT, limits.MAX_WHY)
    assert entry.why[-1].endswith("…")


def test_a_fold_keeps_the_first_time_and_the_last_words(tmp_path):
    (entry,) = run(tmp_path, [REFUSED, REFUSED._replace(time=105, message="2", repeats=1)]).entries
    assert (entry.time, entry.last, entry.message) == (100, 105, "2")


@pytest.mark.parametrize(
    ("query", "expected"),
    [
        pytest.param({"subject": "ns"}, [0, 1, 2], id="a namespace"),
        pytest.param({"subject": "ns/db"}, [0, 1], id="a pod, and not one that starts alike"),
        pytest.param({"subject": "%"}, [], id="SQL wildcards are text"),
        pytest.param({"kinds": ("refused",)}, [0], id="a kind"),
        pytest.param({"reasons": ("Stopped",)}, [3], id="a reason"),
        pytest.param({"since": 150}, [3], id="a time"),
        pytest.param({"limit": 2}, [2, 3], id="a limit keeps the newest"),
    ],
)
def test_filters(tmp_path, query, expected):
    events = [REFUSED, GOT, *numbered(["db2"]), GAVE._replace(subject="ns2/'\n/app", time=200)]
    wanted = subjects(events[index] for index in expected)
    assert subjects(run(tmp_path, events, **query).entries) == wanted
    assert subjects(run(tmp_path, **query).entries) == wanted


def test_memory_and_disk_join_up_and_the_oldest_go(tmp_path, monkeypatch):
    monkeypatch.setattr(archive, "MAX_ROWS", 700)
    run(tmp_path, numbered(range(900)))
    assert subjects(run(tmp_path, numbered(range(900, 1000))).entries) == subjects(
        numbered(range(500, 1000))
    )
    assert subjects(everything(tmp_path)) == subjects(numbered(range(300, 1000)))


@pytest.mark.parametrize(
    "damage",
    [
        pytest.param(lambda data: b"nonsense" * 999, id="not a database"),
        pytest.param(lambda data: data[:4096] + b"\xff" * (len(data) - 4096), id="ruined pages"),
        pytest.param(lambda data: data.replace(b"subject TEXT", b"another TEXT"), id="other table"),
    ],
)
def test_a_garbled_file_is_set_aside(tmp_path, damage):
    run(tmp_path, [REFUSED])
    path = tmp_path / archive.FILE_NAME
    path.write_bytes(garbled := damage(path.read_bytes()))
    run(tmp_path, [GOT])
    assert [each.kind for each in run(tmp_path).entries] == ["allocated"]
    assert garbled in [each.read_bytes() for each in tmp_path.glob("history.db.garbled-*")]


def test_what_0_1_0_wrote_is_read_and_added_to(tmp_path):
    with closing(sqlite3.connect(tmp_path / archive.FILE_NAME)) as database:
        database.executescript(Path(__file__).with_name("history-format-1.sql").read_text())
    refused, allocated, new = run(tmp_path, [GAVE]).entries
    assert (refused.count, refused.last, refused.message) == (2, 105, "3 are free")
    assert (allocated.cpus, allocated.why) == ("2-3", ("It fits one core.",))
    assert run(tmp_path).entries == [refused, allocated, new]


def test_pages_join_up_from_memory_to_disk(tmp_path, monkeypatch):
    monkeypatch.setattr(module, "IN_MEMORY", 5)
    run(tmp_path, numbered(range(20)))

    async def life():
        kept, entries = History(tmp_path), []
        for event in numbered(range(20, 28)):
            kept.add(event)
        while page := (
            await kept.find(Query(older_than=entries[0].id if entries else 0, limit=3))
        ).entries:
            entries = page + entries
        await kept.close()
        return entries

    assert subjects(asyncio.run(life())) == subjects(numbered(range(28)))


def test_a_newer_format_is_left_untouched(tmp_path, caplog):
    path = tmp_path / archive.FILE_NAME
    with closing(sqlite3.connect(path)) as database:
        database.execute(f"PRAGMA user_version = {archive.VERSION + 1}")
    before = path.read_bytes()
    found = run(tmp_path, [GOT])
    assert (len(found.entries), found.complete) == (1, False)
    assert (list(tmp_path.iterdir()), path.read_bytes()) == ([path], before)
    assert "a newer version of nri-cpuset wrote it" in caplog.text


def test_a_full_disk_keeps_its_file_and_catches_up_with_a_bounded_backlog(tmp_path, monkeypatch):
    run(tmp_path, [REFUSED])
    monkeypatch.setattr(module, "RETRY_S", 0.01)
    roomy = archive._SETUP
    monkeypatch.setattr(archive, "_SETUP", f"{roomy}; PRAGMA max_page_count = 1")

    async def life():
        kept = History(tmp_path)
        for event in numbered(range(module.MAX_UNSAVED + 50)):
            kept.add(event)
        saving = asyncio.create_task(kept.keep_saving())
        await until(lambda: kept.failing)
        monkeypatch.setattr(archive, "_SETUP", roomy)
        await until(lambda: not kept.failing)
        saving.cancel()
        await kept.close()

    asyncio.run(life())
    expected = [REFUSED, *numbered(range(50, module.MAX_UNSAVED + 50))]
    assert subjects(everything(tmp_path)) == subjects(expected)


def test_a_disk_that_hangs_from_the_start_costs_only_history(make_node):
    node = make_node(start=False)
    node.state_dir.mkdir()
    os.mkfifo(node.state_dir / archive.FILE_NAME)  # Opening it waits for a writer.
    node.daemon.start()
    assert len(node.run(make_pod("db", 2)).cpus()) == 2
    result = node.cli("events")
    assert "default/db/app: allocated" in result.stdout
    assert "disk that cannot be read" in result.stderr
    assert node.daemon.stop() == 0


def test_a_state_dir_that_cannot_be_made_is_reported(make_node):
    node = make_node(start=False)
    node.state_dir.touch()
    node.daemon.start()
    node.run(make_pod("db", 2))
    wait_until(lambda: "keeping events in memory" in node.daemon.log)
    assert series(node, "history_failing") == {"": 1}
    assert [each["kind"] for each in history(node)] == ["allocated"]


def test_history_outlasts_the_daemon(node):
    node.run(make_pod("db", 2))
    node.daemon.stop()
    node.daemon.start()
    assert [each["kind"] for each in history(node)] == ["allocated", "recovered"]
