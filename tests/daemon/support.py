import json
import re
import sys
from pathlib import Path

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


def with_prelude(node, code):
    """Start the daemon with `code` run first, in its own process."""
    main = "from nri_plugin.cli import main; main()"
    node.daemon.command[:4] = [sys.executable, "-c", f"{code}\n{main}"]
    node.daemon.start()
