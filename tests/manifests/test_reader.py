import io
import json
import sys

import pytest
import yaml

from nri_plugin.allocation.shape import Role
from nri_plugin.allocation.workload import Qos
from nri_plugin.errors import UserError
from nri_plugin.manifests.reader import MAX_PODS, MAX_WARNINGS, read_pods
from nri_plugin.manifests.spec import MAX_CONTAINERS
from nri_plugin.placement.resources import Resources

MIB, GIB = 1 << 20, 1 << 30
WHOLE = {"cpu": 2, "memory": "1Gi"}
POD_TEXT = """\
kind: Pod
metadata:
  name: db
  annotations:
    nri-cpuset/exclusive: "false"
spec:
  containers:
  - name: app
    resources:
      limits:
        cpu: "2"
        memory: 1Gi
"""


def container(name="app", requests=None, limits=None, **more):
    return {"name": name, "resources": {"requests": requests, "limits": limits}, **more}


def pod(*containers, name="db", metadata=None, **spec):
    containers = list(containers or [container(limits=WHOLE)])
    return {
        "kind": "Pod",
        "metadata": {"name": name, **(metadata or {})},
        "spec": {"containers": containers, **spec},
    }


def workload(kind, metadata=None, **spec):
    spec = {"template": {"spec": pod()["spec"]}, **spec}
    if kind == "CronJob":
        spec = {"jobTemplate": {"spec": spec}}
    return {"kind": kind, "metadata": {"name": "w", **(metadata or {})}, "spec": spec}


def custom(kind, spec, **metadata):
    metadata = {"name": "w", **metadata}
    return {"apiVersion": "example.com/v1", "kind": kind, "metadata": metadata, "spec": spec}


def leader_worker_set(replicas, size, **more):
    group = {"size": size, "workerTemplate": TEMPLATE, **more}
    return custom("LeaderWorkerSet", {"replicas": replicas, "leaderWorkerTemplate": group})


TEMPLATE = {"spec": pod()["spec"]}


def owned_by(kind):
    return {"ownerReferences": [{"kind": kind, "name": "w"}]}


@pytest.fixture
def read(tmp_path):
    def read(*documents, **options):
        path = tmp_path / "pods.yaml"
        text = documents[0] if isinstance(documents[0], str) else yaml.safe_dump_all(documents)
        path.write_bytes(text.encode())
        return read_pods([path], **options)

    return read


@pytest.mark.parametrize(
    ("documents", "names"),
    [
        pytest.param([pod(name="a"), pod(name="b")], "a b", id="documents keep their order"),
        pytest.param([{"kind": "List", "items": [pod(), pod(name="b")]}], "db b", id="a List"),
        pytest.param([[pod(), pod(name="b")]], "db b", id="a bare array"),
        pytest.param(
            [{"kind": "PodList", "items": [{**pod(), "kind": None}]}], "db", id="items take a kind"
        ),
        pytest.param([{"kind": "JobSet", "spec": 1}, pod()], "db", id="other kinds are skipped"),
        pytest.param(
            [{"apiVersion": "ray.io/v1", "kind": "RayDeployment"}, pod()],
            "db",
            id="a custom kind is no misspelling",
        ),
        pytest.param([workload("Deployment", replicas=2)], "w-0 w-1", id="replicas are numbered"),
        pytest.param([workload("Deployment")], "w-0", id="one replica by default"),
        pytest.param([workload("Deployment", replicas="2")], "w-0 w-1", id="a quoted count"),
        pytest.param([workload("Deployment", replicas=0), pod()], "db", id="no replicas"),
        pytest.param([workload("StatefulSet", ordinals={"start": 5})], "w-5", id="ordinals"),
        pytest.param([workload("DaemonSet", replicas=3)], "w-0", id="a DaemonSet has one"),
        pytest.param([workload("Job", parallelism=2)], "w-0 w-1", id="a Job's parallelism"),
        pytest.param([workload("Job", parallelism=4, completions=1)], "w-0", id="few completions"),
        pytest.param([workload("Job", completions=9)], "w-0", id="completions run in turn"),
        pytest.param([workload("Job", suspend=True), pod()], "db", id="a suspended Job"),
        pytest.param([workload("CronJob", parallelism=2)], "w-0 w-1", id="a CronJob runs one Job"),
        pytest.param(
            [
                pod(metadata=owned_by("ReplicaSet")),
                workload("ReplicaSet", owned_by("Deployment")),
                workload("Deployment"),
            ],
            "w-0",
            id="a dump counts each pod once",
        ),
        pytest.param([pod(metadata=owned_by("Job"))], "db", id="an absent owner hides nothing"),
        pytest.param(
            [pod(), {"kind": "Pod", "metadata": {"name": "db", "deletionTimestamp": "now"}}],
            "db -db",
            id="a deletion needs no spec",
        ),
        pytest.param([{**pod(), "status": {"phase": "Succeeded"}}], "-db", id="a finished pod"),
        pytest.param(
            [workload("Deployment", replicas=2), workload("Deployment", replicas=1)],
            "w-0 w-1 -w-1 w-0",
            id="scaling down deletes",
        ),
        pytest.param(
            [workload("Job"), workload("Job", {"deletionTimestamp": "now"})],
            "w-0 -w-0",
            id="a workload is deleted with its pods",
        ),
        pytest.param(
            [
                workload("Deployment"),
                workload("Job"),
                workload("Job", parallelism=0),
                workload("Deployment"),
            ],
            "w-0 w.job-0 -w.job-0 w-0",
            id="kinds that share a name keep their pods apart",
        ),
    ],
)
def test_which_pods_are_found(read, documents, names):
    assert ["-" * each.deleted + each.name for each in read(*documents)] == names.split()


def ray_group(name, **counts):
    return {"groupName": name, "template": TEMPLATE, **counts}


@pytest.mark.parametrize(
    ("documents", "names"),
    [
        pytest.param([leader_worker_set(2, 2)], "w-0 w-1 w-2 w-3", id="2 groups of 2"),
        pytest.param(
            [leader_worker_set(2, 3, leaderTemplate=TEMPLATE)],
            "w.leader-0 w.leader-1 w.worker-0 w.worker-1 w.worker-2 w.worker-3",
            id="a leader is one of its group",
        ),
        pytest.param(
            [custom("Rollout", {"replicas": 2, "template": TEMPLATE})], "w-0 w-1", id="Argo"
        ),
        pytest.param(
            [
                custom(
                    "Job",
                    {"tasks": [{"name": n, "replicas": 1, "template": TEMPLATE} for n in "ab"]},
                )
            ],
            "w.a-0 w.b-0",
            id="Volcano's Job is not Kubernetes'",
        ),
        pytest.param(
            [
                custom(
                    "JobSet",
                    {
                        "replicatedJobs": [
                            {
                                "replicas": 2,
                                "template": workload("Job", parallelism=4, completions=2),
                            }
                        ]
                    },
                )
            ],
            "w-0 w-1 w-2 w-3",
            id="counts multiply",
        ),
        pytest.param(
            [
                custom(
                    "RayCluster",
                    {
                        "headGroupSpec": {"template": TEMPLATE},
                        "workerGroupSpecs": [
                            ray_group("tpu", replicas=1, numOfHosts=2),
                            ray_group("idle", replicas=0),
                        ],
                    },
                )
            ],
            "w.head-0 w.tpu-0 w.tpu-1",
            id="Ray",
        ),
        pytest.param(
            [
                custom(
                    "X", {"sets": [{"template": TEMPLATE}, {"count": 2, "podSpec": pod()["spec"]}]}
                )
            ],
            "w.sets0-0 w.sets1-0 w.sets1-1",
            id="templates without names are numbered",
        ),
        pytest.param(
            [custom("Service", {"template": {"spec": {"containers": [{"image": "a"}]}}})],
            "w-0",
            id="Knative's container needs no name",
        ),
        pytest.param(
            [custom("X", {"replicas": "50%", "template": TEMPLATE})], "w-0", id="not a count"
        ),
        pytest.param(
            [custom("X", {"suspend": True, "template": TEMPLATE}), pod()], "db", id="suspended"
        ),
        pytest.param(
            [custom("Policy", {"template": pod({"name": "*"})}), custom("Deployment", {}), pod()],
            "db",
            id="a policy's pattern and a namesake have no pods",
        ),
        pytest.param(
            [leader_worker_set(1, 2), custom("LeaderWorkerSet", None, deletionTimestamp="now")],
            "w-0 w-1 -w-0 -w-1",
            id="it is deleted with its pods",
        ),
        pytest.param(
            [
                leader_worker_set(1, 3),
                workload("StatefulSet", owned_by("LeaderWorkerSet")),
                pod(name="w", metadata=owned_by("StatefulSet")),
                workload("StatefulSet", {"name": "workers", **owned_by("Pod")}, replicas=2),
            ],
            "w-0 workers-0 workers-1",
            id="in a dump it gives way to what it owns",
        ),
    ],
)
def test_pod_templates_are_found_in_any_kind(read, documents, names):
    assert ["-" * each.deleted + each.name for each in read(*documents)] == names.split()


@pytest.mark.parametrize(
    ("document", "warning"),
    [
        ({"kind": "List", "items": [{"metadata": {}}]}, "items[0] is skipped: it has no `kind`"),
        ({"kind": "List", "items": [None]}, "items[0] is skipped"),
        (custom("X", {"template": pod(container(limits={"cpu": "$(N)"}))}), "pods are skipped"),
    ],
)
def test_what_cannot_be_read_but_does_not_stop_kubectl_is_skipped_aloud(read, document, warning):
    warnings = []
    assert [each.name for each in read(document, pod(), warn=warnings.append)] == ["db"]
    assert [warning in each for each in warnings] == [True]


def test_warnings_are_limited(read):
    warnings, strays = [], {f"nri-cpuset/exclusive.c{n}": "true" for n in range(100)}
    read(*[pod(metadata={"annotations": strays})] * 2, warn=warnings.append)
    assert warnings[MAX_WARNINGS:] == [f"only the first {MAX_WARNINGS} warnings are shown"]


def test_a_directory_is_read_in_order_of_names(tmp_path):
    for name in ("b.yml", "a.json", "notes.txt"):
        (tmp_path / name).write_text(json.dumps(pod(name=name)))
    assert [each.name for each in read_pods([tmp_path])] == ["a.json", "b.yml"]


def test_a_resource_of_kubernetes_own_may_be_overcommitted(read):
    batch = "kubernetes.io/batch-cpu"
    (found,) = read(pod(container(requests={batch: 500}, limits={batch: 1000})))
    assert found.need.scalars == {batch: 500}


OURS = {"annotations": {"nri-cpuset/exclusive": "false"}}


@pytest.mark.parametrize(
    ("document", "warning"),
    [
        pytest.param(
            pod(metadata={"annotations": {"nri-cpuset/exclusive.ap": "false"}}),
            "default/db has no such container; did you mean 'app'?",
            id="a misspelt container",
        ),
        pytest.param(
            pod(metadata={"annotations": {"nri-cpuset/near.App": "eth0", "a.io/b.c": ""}}),
            "",
            id="a container that exists, and another's annotation",
        ),
        pytest.param(workload("Deployment", OURS), "the pod template", id="on a workload"),
        pytest.param(
            {**workload("CronJob"), "spec": {"jobTemplate": workload("Job", OURS)}},
            "the pod template",
            id="on a CronJob's Job",
        ),
        pytest.param(
            workload("Deployment", OURS, template=pod(metadata=OURS)), "", id="on its pods too"
        ),
    ],
)
def test_an_annotation_without_effect_gets_a_warning(read, document, warning):
    warnings = []
    read(document, warn=warnings.append)
    assert [each.endswith(warning) for each in warnings] == [True] * bool(warning)


def test_generated_names_differ(read):
    job = pod(name=None, metadata={"generateName": "job-"})
    first, second = (each.name for each in read(job, job))
    assert first != second
    assert first.startswith("job-")


@pytest.mark.parametrize(
    "text",
    [
        pytest.param(json.dumps(yaml.safe_load(POD_TEXT), indent="\t"), id="JSON"),
        pytest.param("\ufeff" + POD_TEXT.replace("\n", "\r\n"), id="a BOM and CRLF"),
        pytest.param(f"---\n# Source: chart\n---\n{POD_TEXT}---\n", id="empty documents"),
        pytest.param(POD_TEXT.replace('"', ""), id="bare values"),
        pytest.param(POD_TEXT.replace('"2"', "2000m"), id="millicores"),
        pytest.param(POD_TEXT.replace('"2"', "2.0"), id="a decimal point"),
        pytest.param(POD_TEXT.replace("Pod", "pod").replace("cpu:", "CPU:"), id="letter case"),
        pytest.param(POD_TEXT.replace("resources", "Resources"), id="a capital in a key"),
        pytest.param(POD_TEXT + "      requests:\n        cpu:\n", id="an amount without a value"),
        pytest.param(POD_TEXT.replace("spec:", "    a.io/b:\nspec:"), id="an empty annotation"),
        pytest.param(
            POD_TEXT.replace("  name: db", "  labels: {a: b, a: c}\n  name: db"), id="a label twice"
        ),
        pytest.param(POD_TEXT.replace("cpu:", "cpu: 7\n        cpu:"), id="the last value counts"),
        pytest.param(
            f"kind: Secret\ndata: {{a: !!binary /w==, b: !vault c}}\n---\n{POD_TEXT}", id="any tag"
        ),
        pytest.param(
            POD_TEXT.replace('"2"', '!!int "2"').replace("db", "!!binary ZGI="), id="tagged values"
        ),
        pytest.param(POD_TEXT.replace("1Gi", "0x4000_0000"), id="hexadecimal"),
        pytest.param(POD_TEXT.replace("1Gi", "010000000000"), id="octal"),
        pytest.param(
            '{"kind": "Service", "a": "\u00e9"}\n' + json.dumps(yaml.safe_load(POD_TEXT), indent=2),
            id="JSON objects in a row",
        ),
        pytest.param(
            f"kind: AllowList\nitems: {{a: b}}\n---\n{POD_TEXT}", id="not a list of objects"
        ),
    ],
)
def test_forms_of_one_pod_read_alike(read, text):
    (found,) = read(text)
    assert [found] == read(POD_TEXT)
    assert found.containers[0].requests == Resources(2000, GIB)
    assert (found.key, found.annotations) == ("default/db", {"nri-cpuset/exclusive": "false"})


def test_a_name_that_looks_like_a_number_stays_as_typed(read):
    assert read(POD_TEXT.replace("db", "1.10"))[0].name == "1.10"


def test_standard_input(monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(POD_TEXT.encode())))
    assert [each.name for each in read_pods(["-"])] == ["db"]


@pytest.mark.parametrize(
    ("document", "qos"),
    [
        pytest.param(pod(), Qos.GUARANTEED, id="limits stand in for requests"),
        pytest.param(pod(container(requests=WHOLE)), Qos.BURSTABLE, id="requests alone"),
        pytest.param(pod(container(limits={"cpu": 2})), Qos.BURSTABLE, id="no memory limit"),
        pytest.param(pod(container("a", {"cpu": 1}, WHOLE)), Qos.BURSTABLE, id="a lower request"),
        pytest.param(pod(container("a", {"cpu": 0}, WHOLE)), Qos.BURSTABLE, id="a request of 0"),
        pytest.param(pod(initContainers=[{"name": "i"}]), Qos.BURSTABLE, id="init counts too"),
        pytest.param(pod({"name": "a"}), Qos.BEST_EFFORT, id="nothing"),
        pytest.param(pod(container(limits={"a.io/b": 1})), Qos.BEST_EFFORT, id="only a device"),
        pytest.param(
            pod({"name": "a"}, resources={"limits": WHOLE}), Qos.GUARANTEED, id="pod-level limits"
        ),
        pytest.param(
            pod(container(requests={"cpu": 1}), resources={"limits": WHOLE}),
            Qos.BURSTABLE,
            id="the pod's request defaults to its containers'",
        ),
    ],
)
def test_qos_class(read, document, qos):
    assert read(document)[0].qos is qos


def test_a_pod_needs_its_peak_and_its_overhead(read):
    scalars = {"hugepages-2048Ki": "8Mi", "nvidia.com/gpu": 1, "ephemeral-storage": "1Gi"}
    (found,) = read(
        pod(
            container(limits=WHOLE | scalars),
            initContainers=[
                container("proxy", limits={"cpu": "500m"}, restartPolicy="Always"),
                container("setup", limits={"cpu": 4}),
            ],
            overhead={"cpu": "250m"},
        )
    )
    assert [each.role for each in found.containers] == [Role.SIDECAR, Role.INIT, Role.APP]
    assert found.need == Resources(4750, GIB, {"hugepages-2Mi": 8 * MIB, "nvidia.com/gpu": 1})
    assert found.total_limits.memory == 0


@pytest.mark.parametrize(
    ("document", "message"),
    [
        ("", "found no pods in"),
        ("just words", "not a Kubernetes object"),
        ({"metadata": {"name": "a"}}, "it has no `kind`"),
        (workload("Deploymnet"), "did you mean 'Deployment'"),
        ({"kind": "Kustomization", "resources": ["a.yaml"]}, "kubectl kustomize"),
        ({"kind": "Pod"}, "metadata.name is missing"),
        (pod(name="n" * 254), "longer than 253"),
        ({**pod(), "spec": {}}, "spec.containers is missing"),
        ({**pod(), "spec": {"containers": {"name": "a"}}}, "spec.containers must be a list"),
        (pod({"name": "a"}, {"name": "a"}), "two containers of one name"),
        (pod(container(limits={"cpu": "2 cores"})), r"containers\[0\].resources.limits.cpu is not"),
        (pod(container(limits={"cpu": -1})), "is negative"),
        (pod(container(limits={"cpu": "1e15"})), "above the limit of 1,000,000"),
        (pod(container(limits={"memory": "7Ei"})), "above the limit of 16Pi"),
        (pod(container(limits={"hugepages-2Mi": "7Ei"})), "above the limit of 16Pi"),
        (pod(container(limits={"cpus": 1})), "did you mean 'cpu'"),
        (pod(container(limits={"cpu": 1, "CPU": 2})), "has cpu twice"),
        (pod(container(limits={"hugepages-0": 1})), "a page size is written"),
        (pod(container(limits={"a.io/b": 0.5})), "not a whole number"),
        (pod(container(requests={"a.io/b": 1})), "needs a limit for a.io/b"),
        (pod(container("a", {"cpu": 3}, WHOLE)), "requests more cpu than its limit"),
        (pod({"name": "a", "resources": {"limit": WHOLE}}), "did you mean 'limits'"),
        (pod({"name": "a", "resources": None, "limits": WHOLE}), "go under `resources`"),
        (
            workload("Deployment", replicas=-1),
            "spec.replicas is not valid: expected a whole number",
        ),
        (workload("Deployment", replicas=2**31 - 1), f"limit of {MAX_PODS}"),
        (pod(container(limits={f"a.io/{n}": 1 for n in range(101)})), "more than 100 resources"),
        (leader_worker_set(100, 100), f"pods over the limit of {MAX_PODS}"),
        (
            workload("Deployment", replicas=MAX_PODS, template=pod(*map(container, "abc"))),
            "containers over the limit of 10000",
        ),
        (
            workload(
                "Job", parallelism=99, template=pod(metadata={"annotations": {"a": "x" * 200_000}})
            ),
            "bytes of annotations over the limit",
        ),
        (pod(*({"name": str(n)} for n in range(MAX_CONTAINERS + 1))), "more than 200 containers"),
        (pod(metadata={"annotations": {"a": "x" * (256 << 10)}}), "limit of 256 KiB"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_bad_input_is_explained(read, document, message):
    with pytest.raises(UserError, match=message) as caught:
        read(document)
    assert "pods.yaml" in str(caught.value)
