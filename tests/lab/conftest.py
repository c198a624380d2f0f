from contextlib import ExitStack
from pathlib import Path

import pytest

from tests.lab import product
from tests.lab.chart import LOGS, charted
from tests.lab.guest import STATE, has_panicked, is_running, lab
from tests.lab.node import Node

SUITES = ("forky", "trixie", "bookworm")
# Those that restart the most come last, and the reboot leaves isolcpus behind.
ORDER = (
    "pinning",
    "resize",
    "policies",
    "devices",
    "api",
    "faults",
    "host_daemons",
    "outage",
    "partitions",
    "noise",
    "old_kernel",
    "package",
    "runtimes",
    "moving",
    "quiet",
    "examples",
    "chart",
    "setup",
    "boot",
)
_HERE = Path(__file__).parent


def pytest_addoption(parser):
    parser.addoption("--lab-suite", choices=SUITES, help="run only on this Debian suite")
    parser.addoption(
        "--lab-form",
        choices=("service", "chart", "chart-cgroupfs"),
        default="service",
        help="with the chart, run only the tests marked every_form or chart_only",
    )
    parser.addoption("--lab-brief", action="store_true", help="leave out those marked thorough")
    parser.addoption(
        "--lab-reuse",
        action="store_true",
        help="use the running guest if there is one, and leave it running; needs --lab-suite",
    )


def pytest_configure(config):
    config.addinivalue_line("markers", "every_suite: also runs on trixie")
    config.addinivalue_line("markers", "suites(*names): runs only on these of the lab's suites")
    config.addinivalue_line("markers", "thorough: left out by --lab-brief")
    config.addinivalue_line("markers", "chart_only: runs only against the chart, with --lab-form")
    config.addinivalue_line("markers", "every_form: also runs against the chart, with --lab-form")
    if config.getoption("lab_reuse", False) and not config.getoption("lab_suite"):
        raise pytest.UsageError("--lab-reuse needs --lab-suite")


def pytest_generate_tests(metafunc):
    everywhere = metafunc.definition.get_closest_marker("every_suite")
    named = metafunc.definition.get_closest_marker("suites")
    metafunc.parametrize("suite", named.args if named else SUITES[: 2 if everywhere else 1])


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    ours = [item for item in items if item.path.parent == _HERE]
    ours.sort(key=lambda item: ORDER.index(item.path.stem.removeprefix("test_")))
    items[:] = [item for item in items if item not in ours]
    if config.getoption("lab_form", "service") == "service":
        ours = [item for item in ours if "chart_only" not in item.keywords]
    else:
        ours = [item for item in ours if {"every_form", "chart_only"} & set(item.keywords)]
    if config.getoption("lab_brief", False):
        ours = [item for item in ours if "thorough" not in item.keywords]
    for suite in SUITES:
        if config.getoption("lab_suite", None) in (suite, None):
            items += [item for item in ours if item.callspec.params["suite"] == suite]


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.failed and is_running():
        journal = Node().attempt("journalctl --no-pager --unit=nri-cpuset --lines=40").stdout
        report.sections.append(("the daemon's journal", journal))
        if logs := Node().attempt(f"tail --lines=40 {LOGS}").stdout:
            report.sections.append(("the logs of the chart's pods", logs))
    if report.failed and has_panicked():
        console = (STATE / "console.log").read_text(errors="replace")
        report.sections.append(("the guest's kernel panicked", console[-12_000:]))
    return report


class Guests:
    """One at a time: asking for another suite discards the guest that runs."""

    def __init__(self, reuse, form):
        self._reuse, self._started = reuse, False
        self._form, self._undo = form, ExitStack()
        self._suite = self._node = None

    def node(self, suite):
        if suite != self._suite or has_panicked():
            self.close()
            self._suite, self._node = suite, None
            self._node = self._in_form(self._prepare(suite))
        assert self._node, f"the {suite} guest could not be set up: see the first error"
        return self._node

    def _prepare(self, suite):
        node = Node()
        product.share_checkout()
        if self._reuse and is_running():
            assert suite in node.sh("cat /etc/os-release"), "the guest is of another suite"
            node.drain()
        else:
            lab("up", "--k8s", f"--suite={suite}", f"--share={product.SHARE}")
            self._started = True
        if suite == "bookworm":
            node.sh(product.HIDE_PYTHON)
            product.install_package(node)
        else:
            product.install(node)
        return node

    def _in_form(self, node):
        config = {}
        if self._form == "chart-cgroupfs":
            self._undo.enter_context(node.tidily()).use_cgroupfs()
            config = {"hostIsolation": "partition"}
        if self._form == "service":
            return node
        return self._undo.enter_context(charted(node, **({"config": config} if config else {})))

    def close(self):
        self._undo.close()
        if self._node:
            self._node.hang_up()
        if self._started and not self._reuse:
            lab("down")


@pytest.fixture(scope="session")
def guests(request):
    option = request.config.getoption
    guests = Guests(option("lab_reuse", False), option("lab_form", "service"))
    yield guests
    guests.close()


@pytest.fixture
def form(request):
    return request.config.getoption("lab_form", "service")


@pytest.fixture
def node(guests, suite):
    """With default settings, and a shared pod of each QoS class."""
    node = guests.node(suite)
    node.neighbours()
    with node.tidily():
        yield node
