import errno
from pathlib import Path

import pytest

from nri_plugin.config.paths import HostPaths
from nri_plugin.host.drop_ins import DIRECTORY, DropIns


def full(path, *_):
    raise OSError(errno.ENOSPC, "No space left on device")


def full_once_made(path, *_):
    path.touch()
    full(path)


def test_a_full_run_gets_no_draft_or_directory_and_keeps_the_older_text(tmp_path, monkeypatch):
    host = HostPaths(tmp_path)
    (root := host.ours(DIRECTORY)).mkdir(parents=True)
    files = DropIns(host, "90-test.conf")
    files.write("old.slice", "older")
    before = sorted(root.rglob("*"))
    monkeypatch.setattr(Path, "write_text", full_once_made)
    monkeypatch.setattr(Path, "symlink_to", full)
    for change, unit in ((files.write, "old"), (files.write, "new"), (files.link, "linked")):
        with pytest.raises(OSError, match="No space"):
            change(f"{unit}.slice", "newer")
    assert sorted(root.rglob("*")) == before
    assert files.read("old.slice") == "older"
