import pytest

from nri_plugin.config.kubelet_files import kubelet_is_static, read_kubelet_config
from nri_plugin.config.schema import Config
from tests.trees import write_tree


def test_the_last_value_of_a_repeated_key_counts_whole(tmp_path):
    write_tree(tmp_path, {"k": "a: {b: 1}\na: {c: 1, c: 2}\n"})
    assert read_kubelet_config(tmp_path / "k") == {"a": {"c": 2}}


@pytest.mark.parametrize(
    ("state", "static"),
    [
        ('{"policyName":"static","defaultCpuSet":"0-7","checksum":1}', True),
        ('{"policyName":"none"}', False),
        ('{"policyName":"sta', False),
        ("[]", False),
        (None, False),
    ],
)
def test_kubelet_is_static(tmp_path, state, static):
    write_tree(tmp_path, {"cpu_manager_state": state})
    assert kubelet_is_static(Config(kubelet_root=tmp_path)) is static
