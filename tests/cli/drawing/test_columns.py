import pytest

from nri_plugin.cli.drawing import columns

LONG = "x" * 50


@pytest.mark.parametrize(
    ("rows", "lines"),
    [
        pytest.param([("abc", "1")], ["A    B", "abc  1"], id="the widest cell sets the column"),
        pytest.param([("", "1"), ("a", "")], ["A  B", "   1", "a"], id="no spaces trail"),
        pytest.param([("", ""), ("a", "1")], ["A  B", "", "a  1"], id="an empty row is a line"),
        pytest.param([("漢字", "1")], ["A     B", "漢字  1"], id="wide letters count twice"),
        pytest.param([(LONG, "1")], ["A  B", f"{LONG}  1"], id="a long cell moves only its row"),
    ],
)
def test_columns(rows, lines):
    assert columns(("A", "B"), rows).plain.splitlines() == lines
