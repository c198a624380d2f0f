"""Finds the shell examples of the README and the docs, and says where each one is run."""

import re
import shutil
import textwrap
from enum import Enum
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
BASH = ("bash", "-e", "-o", "pipefail", "-c")
PODS_YAML = ROOT / "nri_plugin/simulation/examples.yaml"
"""Stands for the reader's own `pods.yaml`."""

_BLOCK = re.compile(r"^( *)```(\w*)\n(.*?)^\1```$", re.MULTILINE | re.DOTALL)
_NEEDS_A_NODE = re.compile(r"\b(sudo|kubectl|systemctl|journalctl|grpcurl)\b")
_CANNOT_RUN = re.compile(r"\bapt-get\b|\.ci/run|-m lab|tests[./]lab|scripts/test *(#|$)", re.M)
_HARMLESS = re.compile(
    r"scripts/(test|setup) |packaging/build |\.venv/bin/python -m (benchmarks|tests)\b"
    r"|(scripts/)?nri-cpuset (simulate|topology)\b|eval \"\$\(_NRI_CPUSET_COMPLETE="
)


class Place(Enum):
    CHECKOUT = "in a scratch copy of the checkout, by tests/test_examples.py"
    CI = "by .ci/run, since the tests cannot run themselves"
    NODE = "on the lab's node, by tests/lab/test_examples.py"
    BESIDE_THE_LAB = "on the lab's host while the guest runs, by tests/lab/test_examples.py"
    CLUSTER = "on the lab's host, with Helm and the guest's cluster, by tests/lab/test_chart.py"


class Example(NamedTuple):
    page: str
    line: int
    script: str

    def __str__(self):
        return f"{self.page}:{self.line}"

    @property
    def place(self):
        """Where a test runs it, or None. Only commands known to be harmless run outside the lab."""
        commands = self.script.replace("\\\n", "").splitlines()
        if all(each.startswith("tests/lab/vm/lab run ") for each in commands):
            return Place.BESIDE_THE_LAB
        if re.fullmatch(r"scripts/test *(#.*)?\n", self.script):
            return Place.CI
        if _CANNOT_RUN.search(self.script):
            return None
        if self.page == "chart.md" or re.search(r"^helm ", self.script, re.MULTILINE):
            return Place.CLUSTER
        if _NEEDS_A_NODE.search(self.script):
            return Place.NODE
        return Place.CHECKOUT if all(map(_HARMLESS.match, commands)) else None


def examples_in(page, text):
    """Yield each shell block. Of a `console` block, only the lines after a prompt are commands."""
    for block in _BLOCK.finditer(text):
        language, script = block[2], textwrap.dedent(block[3])
        if language == "console":
            script = "".join(re.findall(r"^\$ (.*\n)", script, re.MULTILINE))
        if language in ("sh", "bash", "shell", "console"):
            yield Example(page, text.count("\n", 0, block.start()) + 1, script)


EXAMPLES = [each for page in PAGES for each in examples_in(page.name, page.read_text())]


def can_build_packages():
    return all(map(shutil.which, ("apt-get", "buildah", "micromamba", "rpmbuild", "strip")))


def examples_for(place):
    return [each for each in EXAMPLES if each.place is place]
