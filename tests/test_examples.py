"""Every shell example is run as printed: here if it needs no node, and otherwise in the lab."""

import importlib.util
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.examples import (
    BASH,
    EXAMPLES,
    PODS_YAML,
    ROOT,
    Place,
    can_build_packages,
    examples_for,
    examples_in,
)

HAS_FUZZER = importlib.util.find_spec("atheris") is not None


@pytest.fixture(scope="module")
def checkout(tmp_path_factory):
    """A copy whose `.venv` is up to date, lends this one's programs, and can install nothing."""
    copy = tmp_path_factory.mktemp("examples") / "checkout"
    shutil.copytree(ROOT, copy, ignore=shutil.ignore_patterns(".git", ".venv", "__pycache__"))
    shutil.copy(PODS_YAML, copy / "pods.yaml")
    programs = copy / ".venv/bin"
    programs.mkdir(parents=True)
    for name in ("python", "nri-cpuset", "pytest", "ruff", "mypy", "pip"):
        real = "false" if name == "pip" else shlex.quote(str(Path(sys.executable).with_name(name)))
        (programs / name).write_text(f'#!/bin/sh\nexec {real} "$@"\n')
        (programs / name).chmod(0o755)
    stamp = (copy / "pyproject.toml").read_text() + (copy / "requirements.lock").read_text()
    for name in ("ready", "ready-dev", "ready-fuzz"):
        (copy / ".venv" / name).write_text(stamp)
    return copy


def test_every_example_is_run_somewhere():
    assert [f"{each}\n{each.script}" for each in EXAMPLES if not each.place] == []
    assert all(map(examples_for, Place))
    assert "\nscripts/test -q " in (ROOT / ".ci/run").read_text()


@pytest.mark.parametrize(
    ("block", "place"),
    [
        pytest.param("```sh\nnri-cpuset simulate\n```", Place.CHECKOUT, id="harmless"),
        pytest.param("  ```bash\n  sudo nri-cpuset status\n  ```", Place.NODE, id="indented"),
        pytest.param("```console\n$ sudo nri-cpuset plan a\nhelm\n```", Place.NODE, id="output"),
        pytest.param("```sh\nnri-cpuset simulate\nnri-cpuset run\n```", None, id="not harmless"),
        pytest.param("```sh\nscripts/test  # all\n```", Place.CI, id="the whole suite"),
        pytest.param("```sh\nscripts/test -q\nscripts/test\n```", None, id="it would run itself"),
        pytest.param("```sh\nsudo .ci/run\n```", None, id="it would run the lab"),
    ],
)
def test_where_a_block_is_run(block, place):
    (example,) = examples_in("page.md", f"```yaml\na: b\n```\n\n{block}\n")
    assert (example.line, example.place) == (5, place)


@pytest.mark.parametrize("example", examples_for(Place.CHECKOUT), ids=str)
def test_an_example_works_as_printed(checkout, example):
    if "tests.fuzz" in example.script and not HAS_FUZZER:
        pytest.skip("it needs `scripts/setup fuzz`")
    if "packaging/build" in example.script and not can_build_packages():
        pytest.skip("it needs the programs that docs/install.md lists")
    environment = {**os.environ, "PATH": f"{checkout}/.venv/bin:{os.environ['PATH']}"}
    done = subprocess.run(
        [*BASH, example.script],
        cwd=checkout,
        env=environment,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert "Traceback" not in done.stderr
