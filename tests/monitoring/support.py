import json
import subprocess
from contextlib import contextmanager
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

from nri_plugin.control.client import ask
from nri_plugin.simulation.node import COMMAND

REPOSITORY = Path(__file__).parents[2]
HOSTILE = 'a"\\\n<3>\x1b[2J[bold]:smile:\u202e'


def samples(node):
    status, text = node.http_get()
    assert status == 200
    return [each for family in text_string_to_metric_families(text) for each in family.samples]


def series(node, name, *labels):
    """A metric's values, by the values of these labels."""
    found = [each for each in samples(node) if each.name == f"nri_cpuset_{name}"]
    return {" ".join(each.labels[label] for label in labels): each.value for each in found}


def history(node, **query):
    return ask(node.run_dir, "events", query=query)["events"]


def output(node, *arguments, stdin=""):
    result = node.cli(*arguments, stdin=stdin)
    assert result.returncode == 0, result.stderr
    return result.stdout


def report(node, *arguments, stdin=""):
    return json.loads(output(node, *arguments, "--json", stdin=stdin))


def failure(node, *arguments, stdin=""):
    result = node.cli(*arguments, stdin=stdin)
    assert result.returncode
    assert "Traceback" not in result.stderr
    return result.stderr


@contextmanager
def running(node, command, *arguments):
    """A command that goes on. Yields the process, and a function that gives its output so far."""
    path = node.directory / "output"
    with path.open("wb") as file:
        words = [*COMMAND, command, "--config", node.config_path, *arguments]
        process = subprocess.Popen(words, stdout=file, stderr=file)
    try:
        yield process, path.read_text
    finally:
        process.kill()
        process.wait()
