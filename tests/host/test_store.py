import resource
import shutil
import signal
from contextlib import contextmanager
from pathlib import Path

import pytest

from nri_plugin.allocation.records import PodRecord
from nri_plugin.host.store import Store, read_store
from nri_plugin.placement.request import Refusal
from tests.allocation.world import M32, MI, World, rules

ROOTS = frozenset({"kubepods"})
STORED = Path(__file__).parents[1] / "data/state"


def busy_records():
    """One of everything that the format holds."""
    world = World(rules(M32, static_memory=True))
    world.pod("a", 6.5, scale_down_delay="5s")
    world.run("a/side", 0.5)
    world.run("a", 2)
    world.resize("a", 6)
    world.keep("a", world.cpus("a").lowest)
    with pytest.raises(Refusal):
        world.resize("a", 4)
    world.run("b", 2)
    world.resize("b", 3, memory=2 * MI, outcome="unconfirmed")
    world.run("c", 2)
    world.stop("c")
    return {uid: PodRecord.of(pod) for uid, pod in world.books.pods.items()}


def test_what_is_saved_can_be_read_at_once_and_whole(tmp_path):
    records, store = busy_records(), Store(tmp_path)
    store.save({"gone": records["a"]}, ROOTS)
    store.save({**records, "gone": None}, ROOTS)
    assert read_store(tmp_path) == (records, ROOTS)


def test_format_1_still_opens(tmp_path):
    shutil.copy(STORED / "format-1.db", tmp_path / "state.db")
    records = read_store(tmp_path).pods
    app, resizing, hold = (records[uid].claims["app"] for uid in "abc")
    assert list(map(len, app.grant.order)) == [2, 4]
    assert (len(app.keep), app.notice.deadline, len(app.notice.restore(0, 0).coming.cpus)) == (
        1,
        1005,
        4,
    )
    assert records["a"].claims["side"].confined
    assert "kubepods" in read_store(tmp_path).roots
    assert [each.memory for each in resizing.pending.restore().booking.values()] == [2 * MI]
    assert (hold.container, len(hold.grant.restore().cpus)) == ("", 2)


@contextmanager
def full_disk():
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)


def test_a_full_disk_is_outlived(tmp_path):
    records, store = busy_records(), Store(tmp_path)
    store.save({}, ROOTS)
    with full_disk():
        store.save(records, ROOTS)
    assert store.failing
    store.mend()
    assert (store.failing, read_store(tmp_path).pods) == (False, records)


@pytest.mark.parametrize("killed", [False, True])
def test_a_sound_store_on_a_full_disk_is_read_and_stays(tmp_path, killed):
    records, store, run_dir = busy_records(), Store(tmp_path), tmp_path / "run"
    store.save(records, ROOTS)
    if not killed:
        store.close()
    shutil.copytree(tmp_path, run_dir, ignore=shutil.ignore_patterns("run", "*-shm"))
    with full_disk():
        restarted = Store(run_dir)
        restarted.save({}, ROOTS)
    assert restarted.stored == read_store(run_dir) == (records, ROOTS)
    assert not list(run_dir.glob("*garbled*"))


def test_a_damaged_store_is_set_aside_on_a_full_disk_too(tmp_path):
    (tmp_path / "state.db").write_text("not a database" * 100)
    with full_disk():
        assert Store(tmp_path).stored.pods == {}
    assert [path.name.partition("-")[0] for path in tmp_path.iterdir()] == ["state.db.garbled"]
