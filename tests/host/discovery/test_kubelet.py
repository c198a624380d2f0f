import pytest

from nri_plugin.host.discovery.files import HostFiles
from nri_plugin.host.discovery.kubelet import find_kubelet, find_service
from nri_plugin.host.discovery.programs import find_process
from tests.trees import write_tree

DEFAULT = "/var/lib/kubelet/config.yaml"
K3S = "var/lib/rancher/k3s/agent/etc/kubelet.conf.d"
KUBEADM = {
    "usr/lib/systemd/system/kubelet.service": "[Service]\nExecStart=/usr/bin/kubelet\n",
    "usr/lib/systemd/system/kubelet.service.d/10-kubeadm.conf": """
        [Service]
        Environment="A=--config=/k.yaml --v=2" B=--v=3
        EnvironmentFile=-/etc/default/kubelet
        EnvironmentFile=-/missing
        ExecStart=
        ExecStart=/usr/bin/kubelet $A \\
        # a comment
            $B $EXTRA
    """,
    "k.yaml": "{reservedSystemCPUs: '1', cgroupDriver: systemd}",
}


def found(root, files):
    host = HostFiles(write_tree(root, files))
    return find_kubelet(host, find_service(host), DEFAULT)


def running(*arguments):
    return {"proc/50/cmdline": "\0".join(["/usr/bin/kubelet", *arguments, ""])}


@pytest.mark.parametrize(
    ("files", "settings"),
    [
        pytest.param(
            running("--config", "/k", "--config-dir=/d", "--reserved-cpus", "3")
            | {
                "k": "{reservedSystemCPUs: '1', kubeReserved: {cpu: '1', pid: '5'}, a: 1, b: 1}",
                "d/10.conf": "{kubeReserved: {cpu: '2'}, a: 2, b: null}",
                "d/20/x.conf": "a: 3",
                "d/30.yaml": "a: 4",
            },
            {"reservedSystemCPUs": "3", "kubeReserved": {"cpu": "2", "pid": "5"}, "a": 3},
            id="flags beat drop-ins, which merge over the file",
        ),
        pytest.param(
            running(
                "--kube-reserved=cpu=1",
                "--kube-reserved=memory=1Gi",
                "--reserved-memory=0:memory=1Gi,hugepages-1Gi=2Gi;1:memory=2Gi",
            )
            | {DEFAULT: "unused: true"},
            {
                "kubeReserved": {"cpu": "1", "memory": "1Gi"},
                "reservedMemory": [
                    {"numaNode": 0, "limits": {"memory": "1Gi", "hugepages-1Gi": "2Gi"}},
                    {"numaNode": 1, "limits": {"memory": "2Gi"}},
                ],
            },
            id="flags alone, in the config's form",
        ),
        pytest.param(
            running("--reserved-cpus", "", "--v=2"),
            {"reservedSystemCPUs": ""},
            id="an empty value does not swallow the next flag",
        ),
        pytest.param(
            KUBEADM | {"etc/default/kubelet": 'EXTRA="--v=1 --reserved-cpus=0,4"\n'},
            {"reservedSystemCPUs": "0,4", "cgroupDriver": "systemd"},
            id="a stopped kubeadm kubelet",
        ),
        pytest.param(
            running("--reserved-cpus=7") | {"proc/50/cgroup": "0::/kubepods/x", DEFAULT: "a: 1"},
            {"a": 1},
            id="a kubelet inside a pod is not the node's",
        ),
        pytest.param(
            {
                "etc/kubernetes/kubelet/config.json": '{"a": 1, "b": 1}',
                "etc/kubernetes/kubelet/config.json.d/40-nodeadm.conf": '{"b": 2}',
            },
            {"a": 1, "b": 2},
            id="EKS",
        ),
        pytest.param(
            running("--reserved-cpus=7") | {"proc/50/status": "Uid:\t1000\t1000", DEFAULT: "a: 1"},
            {"a": 1},
            id="nor is a user's process of that name",
        ),
        pytest.param(
            {"etc/systemd/system/kubelet.service": "ExecStart=/bin/wrap start", DEFAULT: "a: 1"},
            {"a": 1},
            id="a wrapper's arguments are not kubelet's",
        ),
        pytest.param(
            running("--config=/out/of/view") | {DEFAULT: "a: 1"},
            {"a": 1},
            id="kubeletConfig stands in for a file that is not there",
        ),
        pytest.param({"home/kubernetes/kubelet-config.yaml": "a: 1"}, {"a": 1}, id="GKE"),
        pytest.param(
            {
                "etc/systemd/system/k3s.service": "ExecStart=/usr/local/bin/k3s \\\n server \\\n"
                "\t'--kubelet-arg' \\\n\t'cpu-manager-policy=static' \\\n\n",
                "etc/rancher/k3s/config.yaml": "kubelet-arg: [reserved-cpus=1, config=/own.yaml]",
                "etc/rancher/k3s/config.yaml.d/a.yaml": "kubelet-arg+: reserved-cpus=2",
                f"{K3S}/00-k3s-defaults.conf": "{a: 1, b: 1}",
                f"{K3S}/10-cli-config.conf": "stale: true",
                f"{K3S}/99.conf": "b: 3",
                "own.yaml": "{a: 2, b: 2}",
            },
            {"a": 2, "b": 3, "reservedSystemCPUs": "2", "cpuManagerPolicy": "static"},
            id="k3s",
        ),
        pytest.param(
            {
                "usr/local/lib/systemd/system/rke2-agent.service": "ExecStart=/bin/rke2 agent",
                "etc/rancher/rke2/config.yaml": "{data-dir: /data, kubelet-arg: [reserved-cpus=1]}",
                "etc/rancher/rke2/config.yaml.d/a.yaml": "kubelet-arg: [--cgroup-driver=systemd]",
                "data/agent/etc/kubelet.conf.d/00-rke2-defaults.conf": "a: 1",
            },
            {"a": 1, "cgroupDriver": "systemd"},
            id="RKE2, where a key without + replaces",
        ),
        pytest.param({DEFAULT: "a: 1\na: 2"}, {"a": 2}, id="kubelet takes a key's last value"),
        pytest.param(
            {
                "etc/systemd/system/k3s.service": "ExecStart=/bin/k3s server",
                "etc/rancher/k3s/config.yaml": "kubelet-arg: cpu-manager-policy=static\n"
                "kubelet-arg: []\nkubelet-arg+: reserved-cpus=1\n"
                "kubelet-arg+: [cgroup-driver=systemd]",
            },
            {"reservedSystemCPUs": "1", "cgroupDriver": "systemd"},
            id="so does k3s, unless the key has a +",
        ),
    ],
)
def test_settings(files, settings, tmp_path):
    assert found(tmp_path, files).settings == settings


def test_of_rke2s_units_the_enabled_one_counts(tmp_path):
    files = {
        "usr/lib/systemd/system/rke2-server.service": "",
        "usr/lib/systemd/system/rke2-agent.service": "",
        "etc/systemd/system/multi-user.target.wants/rke2-agent.service": "",
    }
    assert find_service(HostFiles(write_tree(tmp_path, files))).unit == "rke2-agent.service"


def test_a_node_without_kubelet(tmp_path):
    assert found(tmp_path, {}) is None


def test_seen_from_a_pod_its_cgroup_is_still_the_hosts(tmp_path):
    files = running() | {"proc/50/cgroup": "0::/../../../../system.slice/kubelet.service\n"}
    process = find_process(HostFiles(write_tree(tmp_path, files)), "kubelet")
    assert process.cgroup == "/system.slice/kubelet.service"
