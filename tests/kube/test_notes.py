from nri_plugin.allocation.events import ContainerRef, Event, Kind
from nri_plugin.kube.notes import (
    BURST,
    MAX_MESSAGE,
    MAX_SERIES,
    REFILL_S,
    Folder,
    Note,
    is_worth_telling,
    note_of,
)

APP = ContainerRef("uid", "ns", "db", "app")


def written(folder, now):
    """Write all that is due, and return the counts."""
    counts = []
    while (upcoming := folder.next_write()) and upcoming[1] <= now:
        counts.append(upcoming[0].count)
        folder.wrote(upcoming[0], counts[-1], now)
    return counts


def test_an_hour_of_refusals_with_changing_figures_is_one_event_and_few_writes():
    folder, counts = Folder(), []
    for second in range(3600):
        event = Event(second, Kind.RESIZE_REFUSED, "NotEnoughCPUs", APP, f"available={second}")
        folder.add(note_of(event), second)
        counts += written(folder, second)
    assert counts == [1, 61, 181, 421, 901, 1501, 2101, 2701, 3301]
    assert written(folder, 9999) == [3600]


def test_different_events_of_one_object_are_limited_in_rate():
    folder, writes = Folder(), 0
    for second in range(601):
        folder.add(Note("CPUsResized", False, "", second), second)
        writes += len(written(folder, second))
    assert writes == BURST + 600 / REFILL_S


def test_only_the_latest_events_wait_for_the_server():
    folder = Folder()
    for number in range(1, 101):
        folder.add(Note("CPUsResized", False, "", number), 0, count=number)
    assert written(folder, 0) == list(range(101 - MAX_SERIES, 101))


def test_every_kind_is_told_but_those_that_a_quiet_node_has():
    untold = {kind for kind in Kind if not is_worth_telling(Event(0, kind, "Stopped", APP))}
    assert untold == {Kind.RECOVERED, Kind.RELEASED, Kind.KEEP_SET}


def test_a_message_is_one_bounded_line():
    note = note_of(Event(0, Kind.REFUSED, "BadAnnotation", APP, "\x1b[2J\n\ud800" * 1000))
    assert note.message.isprintable()
    assert len(note.message) == MAX_MESSAGE
