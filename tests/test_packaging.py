"""The packages and the image are whole. tests/lab/test_package.py installs the .deb on a node."""

import json
import os
import re
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest

from tests.chart.helm import NAME, needs_helm, render
from tests.examples import ROOT, can_build_packages

pytestmark = pytest.mark.skipif(
    not can_build_packages(), reason="it needs the programs that docs/install.md lists"
)
as_root = pytest.mark.skipif(os.geteuid(), reason="it needs root")


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def inside(root, *command, **options):
    """Run a command with nothing but that root, and /dev/null."""
    (root / "dev/null").touch()
    return run(shutil.which("chroot"), root, *command, **options)


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    """Each kind's file."""
    kinds, out = ("deb", "rpm", "image"), tmp_path_factory.mktemp("dist")
    files = run(ROOT / "packaging/build", *kinds, "--out", out).splitlines()
    return dict(zip(kinds, files, strict=True))


def unpack_image(archive, root, layers=slice(None)):
    """Return its settings."""
    root.mkdir(exist_ok=True)
    with tarfile.open(archive) as image:
        (manifest,) = json.load(image.extractfile("manifest.json"))
        for layer in manifest["Layers"][layers]:
            subprocess.run(["tar", "-xC", root], input=image.extractfile(layer).read(), check=True)
        return json.load(image.extractfile(manifest["Config"]))["config"]


@as_root
def test_the_image_simulates_through_its_entry_point(built, tmp_path):
    config = unpack_image(built["image"], tmp_path)
    environment = dict(each.split("=", 1) for each in config["Env"])
    assert "Shared pool" in inside(tmp_path, *config["Entrypoint"], "simulate", env=environment)


@as_root
@needs_helm
def test_the_charts_probes_work_with_the_images_programs(built, tmp_path):
    unpack_image(built["image"], tmp_path, layers=slice(1))
    (container,) = render()["DaemonSet", NAME]["spec"]["template"]["spec"]["containers"]
    file, environment = tmp_path / "line", {"PATH": "/bin", "NRI_CPUSET_READINESS": "/line"}

    def probe(kind):
        command = [shutil.which("chroot"), tmp_path, *container[f"{kind}Probe"]["exec"]["command"]]
        done = subprocess.run(command, env=environment, capture_output=True, text=True)
        return done.returncode, done.stdout + done.stderr

    assert probe("readiness") == (1, "starting\n")
    for line, status in (("NRI is `off`; $see * why\n", 1), ("ready\n", 0)):
        file.write_text(line)
        assert probe("readiness") == (status, line)
        assert probe("liveness") == (0, "")
    os.utime(file, (1, 1))
    assert probe("liveness") == (1, "")


@as_root
def test_the_rpm_installs_into_a_root_without_python_simulates_there_and_goes(built, tmp_path):
    unpack_image(built["image"], tmp_path, layers=slice(1))
    assert not list(tmp_path.rglob("*python*"))
    rpm = ("rpm", "--root", tmp_path, "--nodeps")
    assert "run: nri-cpuset install" in run(*rpm, "--install", built["rpm"])
    assert "Shared pool" in inside(tmp_path, "/usr/bin/nri-cpuset", "simulate")
    run(*rpm, "--verify", "nri-cpuset")
    run(*rpm, "--erase", "nri-cpuset")
    assert not (tmp_path / "opt/nri-cpuset").exists()
    needs = run("rpm", "--query", "--requires", "--package", built["rpm"]).splitlines()
    assert {each for each in needs if not each.startswith("rpmlib")} == {"/bin/sh", "glibc >= 2.28"}


def test_the_deb_has_the_locked_versions_and_needs_only_the_glibc_that_it_names(built, tmp_path):
    run("dpkg-deb", "--extract", built["deb"], tmp_path)
    python = tmp_path / "opt/nri-cpuset/python"
    assert "version" in run(tmp_path / "usr/bin/nri-cpuset", "--version")
    # These are loaded late, and bring libraries with them.
    modules = "grpc.aio, pyroute2, sqlite3, ssl, nri_plugin.kube.connection"
    maps = run(
        python / "bin/python", "-Ic", f"import {modules}; print(open('/proc/self/maps').read())"
    )
    loaded = map(Path, re.findall(r"/\S+\.so\b\S*", maps))
    foreign = {re.split("[.-]", each.name)[0] for each in loaded if python not in each.parents}
    assert "libc" in foreign
    assert foreign <= {"ld", "libc", "libdl", "libm", "libpthread", "librt", "libutil"}

    locked = set(re.findall(r"^(\S+==\S+)", (ROOT / "requirements.lock").read_text(), re.M))
    names = (path.stem.lower().split("-") for path in python.glob("lib/*/*/*.dist-info"))
    found = {f"{name.replace('_', '-')}=={version}" for name, version in names}
    assert {each.partition("=")[0] for each in found - locked} == {"nri-cpuset"}

    versions = run("objdump", "--private-headers", *python.rglob("*.so*"), python / "bin/python")
    newest = max(map(int, re.findall(r"GLIBC_2\.(\d+)", versions)))
    named = run("dpkg-deb", "--field", built["deb"], "Depends")
    assert newest <= int(re.fullmatch(r"libc6 \(>= 2\.(\d+)\)\n", named)[1])


@as_root
def test_the_deb_takes_the_place_of_a_venv_and_leaves_nothing(built, tmp_path):
    prefix = tmp_path / "opt/nri-cpuset"
    run(sys.executable, "-m", "venv", "--without-pip", prefix)
    (prefix / "bin/nri-cpuset").write_text("pip's")
    (tmp_path / "var/lib/dpkg").mkdir(parents=True)
    dpkg = ("dpkg", f"--root={tmp_path}", "--log=/dev/null")
    dpkg += ("--force-depends,script-chrootless,unsafe-io",)
    run(*dpkg, "--install", built["deb"])
    assert sorted(os.listdir(prefix)) == ["bin", "licenses", "python"]
    assert os.listdir(prefix / "bin") == ["nri-cpuset"]
    assert "version" in run(prefix / "bin/nri-cpuset", "--version")
    run(*dpkg, "--purge", "nri-cpuset")
    assert not prefix.exists()
