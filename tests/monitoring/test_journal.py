import logging
import os
import re
import sys

import pytest

from nri_plugin.monitoring import journal
from nri_plugin.monitoring.journal import log_to_journal
from nri_plugin.simulation.manifest import make_pod
from nri_plugin.simulation.waiting import wait_until

log = logging.getLogger("nri_plugin.example")


@pytest.mark.parametrize(
    ("level", "message", "line"),
    [
        pytest.param(logging.INFO, "hello", "<6>hello\n", id="info is priority 6"),
        pytest.param(logging.WARNING, "hello", "<4>hello\n", id="a warning is priority 4"),
        pytest.param(logging.ERROR, "hello", "<3>hello\n", id="an error is priority 3"),
        pytest.param(logging.DEBUG, "hello", "", id="debugging is left out"),
        pytest.param(logging.INFO, "a\n<0>b", "<6>a\\n<0>b\n", id="a line break forges no entry"),
        pytest.param(logging.INFO, "\x1b[2J\udc80", "<6>\\x1b[2J\\udc80\n", id="escapes are text"),
        pytest.param(logging.INFO, "größe", "<6>größe\n", id="letters stay letters"),
    ],
)
def test_in_the_journal(monkeypatch, capfd, level, message, line):
    # pytest would keep the record too, and xdist cannot send a surrogate.
    monkeypatch.setattr(logging.getLogger(), "handlers", [])
    stream = os.fstat(sys.stderr.fileno())
    monkeypatch.setenv("JOURNAL_STREAM", f"{stream.st_dev}:{stream.st_ino}")
    with log_to_journal():
        log.log(level, "%s", message)
    assert capfd.readouterr().err == line


def test_elsewhere_a_record_is_one_line_with_its_time(monkeypatch, capfd):
    monkeypatch.setenv("JOURNAL_STREAM", "1:2")  # As a desktop's terminal has it.
    with log_to_journal():
        log.error("failed", exc_info=ValueError("x" * 100_000 + "the end"))
    (line,) = capfd.readouterr().err.splitlines()
    assert re.fullmatch(r"[-\d]{10} [:\d]{8} ERROR +failed\\nValueError: x+ \.\.\. x+the end", line)
    assert len(line) < journal.MAX_LINE_CHARACTERS + 100


def test_a_stuck_reader_costs_lines_and_is_told_how_many(monkeypatch):
    monkeypatch.setattr(journal, "_FLUSH_WITHIN_S", 0.05)
    total = 3 * journal.MAX_WAITING_LINES
    reading, writing = os.pipe()
    with open(reading) as reader, open(writing, "w") as pipe:
        monkeypatch.setattr(sys, "stderr", pipe)
        with log_to_journal():
            for _ in range(total):
                log.info("x" * 200)
        kept = dropped = 0
        while kept + dropped < total:
            confession = re.search(r"dropped (\d+) log lines", reader.readline())
            dropped += int(confession[1]) if confession else 0
            kept += not confession
    assert dropped
    assert kept + dropped == total


def test_a_repeated_refusal_is_logged_once(node):
    big = node.run(make_pod("big", 99))
    big.start()
    big.start()
    db = node.run(make_pod("db", 2))
    wait_until(lambda: f"default/db/app: allocated CPUs {db.cpus()} (Created)" in node.daemon.log)
    assert node.daemon.log.count("WARNING default/big/app: refused (NotEnoughCPUs)") == 1
