from pathlib import Path

import pytest

from nri_plugin.config.kubeconfig import read_login
from nri_plugin.config.paths import HostPaths
from nri_plugin.errors import UserError

CONTEXT = "current-context: c\ncontexts: [{name: c, context: {cluster: k, user: u}}]\n"


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "is not a kubeconfig"),
        ("token: 'secret", "is not valid YAML$"),
        ("clusters: 5", "clusters"),
        ("contexts: null", "no current context"),
        (CONTEXT, "no cluster 'k'"),
        (CONTEXT + "clusters: [{name: k}]", "names no server"),
        (CONTEXT + "clusters: [{name: k, cluster: {server: s}}]", "no user 'u'"),
    ],
)
def test_a_bad_kubeconfig_is_refused_with_its_cause(tmp_path, text, cause):
    (tmp_path / "conf").write_text(text)
    with pytest.raises(UserError, match=cause):
        read_login(HostPaths(tmp_path), Path("/conf"))


def test_a_token_may_be_a_block_scalar(tmp_path):
    rest = "clusters: [{name: k, cluster: {server: s}}]\nusers:\n- name: u\n  user:\n    token: |\n"
    (tmp_path / "conf").write_text(f"{CONTEXT}{rest}      secret\n")
    assert read_login(HostPaths(tmp_path), Path("/conf")).user == {"token": "secret"}
