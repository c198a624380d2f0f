import pytest

from nri_plugin.errors import UserError
from nri_plugin.manifests.field import Field
from nri_plugin.scheduler.constraints import Constraints, Taint

LABELS = {"zone": "a", "cores": "64"}
GPU = Taint("gpu", "NoSchedule", "yes")


def affinity(*terms, kind="matchExpressions"):
    keys = ("key", "operator", "values")
    written = [{kind: [dict(zip(keys, each, strict=False)) for each in term]} for term in terms]
    required = {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": written}}
    return {"affinity": {"nodeAffinity": required}}


def tolerating(**toleration):
    return {"tolerations": [toleration]}


@pytest.mark.parametrize(
    ("spec", "taints", "allowed"),
    [
        pytest.param({"nodeSelector": {"zone": "a"}}, [], True, id="a selector that matches"),
        pytest.param({"nodeSelector": {"zone": "b"}}, [], False, id="one that does not"),
        pytest.param({"nodeName": "other"}, [], False, id="another node's name"),
        pytest.param(
            affinity([("zone", "In", ["b"])], [("cores", "Gt", ["32"])]), [], True, id="any term"
        ),
        pytest.param(
            affinity([("zone", "Exists"), ("cores", "Lt", ["32"])]), [], False, id="all of a term"
        ),
        pytest.param(
            affinity([("rack", "NotIn", ["1"]), ("x", "DoesNotExist")]),
            [],
            True,
            id="absent labels",
        ),
        pytest.param(affinity([]), [], False, id="an empty term matches nothing"),
        pytest.param(
            affinity([("metadata.name", "In", ["n"])], kind="matchFields"), [], True, id="fields"
        ),
        pytest.param({}, [GPU], False, id="a taint"),
        pytest.param({}, [Taint("gpu", "PreferNoSchedule")], True, id="a soft taint"),
        pytest.param(tolerating(key="gpu", value="yes"), [GPU], True, id="its value tolerated"),
        pytest.param(tolerating(key="gpu", value="no"), [GPU], False, id="another value"),
        pytest.param(tolerating(operator="Exists"), [GPU], True, id="every taint tolerated"),
        pytest.param(
            tolerating(operator="Exists", effect="NoExecute"), [GPU], False, id="another effect"
        ),
    ],
)
def test_which_nodes_a_pod_allows(spec, taints, allowed):
    assert (not Constraints(Field(spec, "pod")).why_not("n", LABELS, taints)) == allowed


def test_an_unknown_operator_is_named():
    with pytest.raises(UserError, match=r"operator is unknown; did you mean 'NotIn'"):
        Constraints(Field(affinity([("zone", "Notin", ["a"])]), "pod"))
