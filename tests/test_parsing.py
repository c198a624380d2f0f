import pytest

from nri_plugin.parsing import parse_boolean, parse_choice, parse_duration
from nri_plugin.placement.policy import Scope


@pytest.mark.parametrize(
    ("text", "seconds"),
    [("1d2h3m4s5ms", 93784.005), ("1h 30M", 5400), ("500ms", 0.5), ("0.5m", 30), ("1m5", 65)],
)
def test_durations(text, seconds):
    assert parse_duration(text, "5s", bare_seconds=True) == seconds


@pytest.mark.parametrize("text", ["", "5", "s", "5s1m", "-1s", "1e3s", "9" * 400 + "s"])
def test_what_is_no_duration(text):
    with pytest.raises(ValueError, match="is not a duration such as 5s"):
        parse_duration(text, "5s")


def test_case_and_spaces_do_not_matter():
    assert (parse_boolean(" Yes"), parse_boolean("OFF\n")) == (True, False)
    assert parse_choice(" POD ", Scope) is Scope.POD
