import pytest

from nri_plugin.host.originals import Change, Originals


@pytest.fixture
def reopened(tmp_path):
    """Opens the table anew each time, as after a crash."""
    return lambda: Originals(tmp_path, "masks")


def test_the_original_is_saved_once_and_outlives_the_process(reopened):
    reopened().record({"a": Change("0-7", "0-5")})
    reopened().record({"a": Change("0-5", "0-3")})
    assert reopened().without_us("a", "0-3") == "0-7"


def test_a_crash_between_the_record_and_the_write_loses_nothing(reopened):
    reopened().record({"a": Change("0-7", "0-5")})
    reopened().record({"a": Change("0-5", "0-3")})
    assert reopened().without_us("a", "0-5") == "0-7"


def test_a_value_that_is_not_ours_is_left(reopened):
    reopened().record({"a": Change("0-7", "0-5")})
    assert reopened().without_us("a", "1") == "1"
    assert reopened().without_us("b", "0-5") == "0-5"


@pytest.mark.parametrize(("adopt", "restored"), [(False, "0-7"), (True, "4-6")])
def test_anothers_value_replaces_the_original_only_if_adopted(reopened, adopt, restored):
    reopened().record({"a": Change("0-7", "0-5")})
    reopened().record({"a": Change("4-6", "4-5", adopt)})
    assert reopened().without_us("a", "4-5") == restored


def test_there_is_a_file_only_while_there_are_originals(reopened, tmp_path):
    table = reopened()
    table.record({})
    assert not list(tmp_path.iterdir())
    table.record({"a": Change("1", "2"), "b": Change("1", "2")})
    table.forget(["a", "unknown"])
    assert list(reopened()) == ["b"]
    table.forget(table)
    assert not list(tmp_path.glob("*/*"))


def test_what_cannot_be_saved_is_not_entered(reopened, tmp_path):
    table = reopened()
    (tmp_path / "originals").touch()
    with pytest.raises(FileExistsError):
        table.record({"a": Change("1", "2")})
    assert "a" not in table


def test_a_garbled_file_is_reported_and_counts_as_empty(reopened, tmp_path, caplog):
    reopened().record({"a": Change("1", "2")})
    (tmp_path / "originals/masks.json").write_text('{"a": 7}')
    assert not reopened()
    assert "masks.json" in caplog.text


def test_values_that_are_still_queued_stay_ours_until_a_write_is_known_to_have_arrived(tmp_path):
    table = Originals(tmp_path, "slices")
    for wanted in ("0-5", "0-3", "0-1"):
        table.record({"system.slice": Change("0-7", wanted, queued=True)})
    assert Originals(tmp_path, "slices").without_us("system.slice", "0-5") == "0-7"
    table.record({"system.slice": Change("0-1", "0-1")})
    assert table.without_us("system.slice", "0-5") == "0-5"
