import json
import re
import resource
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

from nri_plugin.config.kubeconfig import read_login
from nri_plugin.config.paths import HostPaths
from nri_plugin.simulation import waiting


def wait_until(condition):
    waiting.wait_until(condition, 60)


def metric(node, name, *labels):
    """The sum over the series that have these labels, given as `key="value"`."""
    series = re.findall(rf"^nri_cpuset_{name}(\{{.*\}})? (\S+)$", node.http_get()[1], re.MULTILINE)
    assert series, name
    return sum(float(value) for has, value in series if all(label in has for label in labels))


def status(node):
    return json.loads(node.cli("status", "--json").stdout)


def notice(pod, name):
    (mount,) = [m for m in pod.containers["app"].message.mounts if "nri-cpuset" in m.destination]
    assert "ro" in mount.options
    return Path(mount.source, name).read_text().strip()


def copy_credentials(node, kubeconfig):
    """Put a kubeconfig and the files that it names below the node's `hostRoot`."""
    kubeconfig = Path(kubeconfig)
    if kubeconfig.exists():
        for file in (*read_login(HostPaths(), kubeconfig).files, kubeconfig):
            copy = HostPaths(node.host.root).ours(file)
            copy.parent.mkdir(parents=True, exist_ok=True)
            copy.write_bytes(file.read_bytes())


def with_prelude(node, code):
    """Start the daemon with `code` run first, in its own process."""
    main = "from nri_plugin.cli import main; main()"
    node.daemon.command[:4] = [sys.executable, "-c", f"{code}\n{main}"]
    node.daemon.start()


@contextmanager
def full_disk(node, spare=0):
    """No file of the daemon's can grow past `spare` bytes, its log and the cgroups' included."""
    limits = resource.prlimit(node.daemon.pid, resource.RLIMIT_FSIZE)
    resource.prlimit(node.daemon.pid, resource.RLIMIT_FSIZE, (spare, limits[1]))
    try:
        yield
    finally:
        with suppress(ProcessLookupError):
            resource.prlimit(node.daemon.pid, resource.RLIMIT_FSIZE, limits)


_SETTABLE_CLOCK = """
import pathlib, time
real, real_ns = time.time, time.time_ns
offset = lambda: int(pathlib.Path({path!r}).read_text())
time.time, time.time_ns = lambda: real() + offset(), lambda: real_ns() + offset() * 10**9
"""


def with_settable_clock(node):
    """Start the daemon, and return a function that sets its wall clock so many seconds off."""
    path = node.directory / "clock"

    def set_offset(seconds):
        path.with_suffix(".new").write_text(str(seconds))
        path.with_suffix(".new").replace(path)

    set_offset(0)
    with_prelude(node, _SETTABLE_CLOCK.format(path=str(path)))
    return set_offset
