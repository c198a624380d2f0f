import pytest

from nri_plugin.errors import UserError
from nri_plugin.simulation.equipment import equip, read_policy
from nri_plugin.simulation.machine_file import load_machine


@pytest.mark.parametrize(
    ("item", "message"),
    [
        ("nvidia.com/gpu", "expected NAME=AMOUNT"),
        ("cpu=4", "only memory, huge pages and extended"),
        ("nvidia.com/gpu=1@0", "has no NUMA node"),
        ("hugepages-1Gi=4", "the amount is in bytes"),
        ("hugepages-1Gi=4Gi@2", "NUMA nodes are 0-1"),
        ("hugepages-1Gi=1Ti", "less than its huge pages take"),
    ],
)
def test_bad_equipment_is_explained(item, message):
    with pytest.raises(UserError, match=message):
        equip(load_machine("small-2s-12"), [item])


def test_a_simulated_node_leaves_the_real_nodes_cluster_alone(tmp_path):
    config = tmp_path / "config.yaml"
    config.write_text("{kubeconfig: /k, publishTopology: true, placement: kubelet}")
    assert read_policy(config) == {"placement": "kubelet"}
