"""Helm, for the tests of the chart. `python -m tests.chart.helm` installs it."""

import json
import subprocess
from pathlib import Path

import pytest
import yaml

VERSION = "4.2.0"
PREFIX = Path.home() / f".cache/nri-cpuset-helm-{VERSION}"
HELM = PREFIX / "bin/helm"
CHART = Path(__file__).parents[2] / "deploy/helm/nri-cpuset"
NAME, NAMESPACE = "nri-cpuset", "kube-system"

needs_helm = pytest.mark.skipif(
    not HELM.exists(), reason="needs helm: .venv/bin/python -m tests.chart.helm"
)


def install():
    if not HELM.exists():
        package = f"kubernetes-helm={VERSION}"
        command = ["micromamba", "create", "-qy", "-p", PREFIX, "-c", "conda-forge", package]
        subprocess.run(command, check=True)


def helm(*arguments, values=None, kubeconfig="/dev/null", check=True):
    """Run it for the release's namespace. It never sees the kubeconfig of whoever tests."""
    command = [HELM, *arguments, f"--namespace={NAMESPACE}", f"--kubeconfig={kubeconfig}"]
    command += [] if values is None else ["--values=-"]
    done = subprocess.run(command, input=json.dumps(values), capture_output=True, text=True)
    assert not (check and done.returncode), done.stdout + done.stderr
    return done


def render(**values):
    """Return the chart's objects, by kind and name."""
    text = helm("template", NAME, CHART, values=values).stdout
    objects = filter(None, yaml.safe_load_all(text))
    return {(each["kind"], each["metadata"]["name"]): each for each in objects}


if __name__ == "__main__":
    install()
