import pytest

from nri_plugin.wording import sentence


@pytest.mark.parametrize(
    ("event", "words"),
    [
        (("grown", "Resized", "2-5", "was on 2-3"), "grown to CPUs 2-5 (Resized): was on 2-3"),
        (("shrunk", "Resized", "", ""), "shrunk to the shared pool (Resized)"),
        (("resize_refused", "MustKeep", "", "{}"), "resize refused (MustKeep): {}"),
    ],
)
def test_an_event_reads_as_a_sentence(event, words):
    assert sentence(*event) == words
