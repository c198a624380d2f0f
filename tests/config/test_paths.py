from pathlib import Path

import pytest

from nri_plugin.config.paths import HostPaths
from nri_plugin.errors import UserError
from nri_plugin.host.discovery.files import HostFiles
from tests.trees import write_tree

LINKS = {"var/run": "/run", "var/lock": "../run/lock", "up": "../../..", "loop": "/loop"}


@pytest.fixture
def root(tmp_path):
    write_tree(tmp_path, {"run/nri/a.conf": "inside", "var/x": ""})
    for name, target in LINKS.items():
        (tmp_path / name).symlink_to(target)
    return tmp_path


@pytest.mark.parametrize(
    ("name", "found"),
    [
        pytest.param("/var/run/nri/nri.sock", "run/nri/nri.sock", id="an absolute link"),
        pytest.param("/var/lock/a", "run/lock/a", id="a relative link"),
        pytest.param("/var/run", "run", id="a link in the last place"),
        pytest.param("/var/run/../etc", "etc", id=".. leaves the link's target"),
        pytest.param("/../../etc", "etc", id=".. stops at the root"),
        pytest.param("/up/etc", "etc", id="also in a link"),
    ],
)
def test_no_name_leads_out_of_the_root(root, name, found):
    host = HostPaths(root)
    assert host.ours(name) == root / found
    assert host.theirs(host.ours(name)) == Path("/", found)


def test_an_entry_is_the_link_itself(root):
    assert HostPaths(root).entry("/up/var/run") == root / "var/run"


def test_a_loop_of_links_is_an_error(root):
    with pytest.raises(UserError, match="loop"):
        HostPaths(root).ours("/loop/a")


def test_on_the_host_itself_and_outside_the_root_names_stay(root):
    assert HostPaths().ours("/var/run/nri") == Path("/var/run/nri")
    assert HostPaths(root).theirs(Path("/elsewhere")) == Path("/elsewhere")


def test_files_are_found_and_read_through_an_absolute_link(root):
    host = HostFiles(root)
    assert host.glob("/var/run/*/*.conf") == ["/var/run/nri/a.conf"]
    assert host.text("/var/run/nri/a.conf") == "inside"
