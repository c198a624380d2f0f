"""Where things are in the tree of the `tree` fixture."""

KUBELET = "etc/kubernetes/kubelet.yaml"
CONFIG = "etc/nri-cpuset/config.yaml"
UNIT = "etc/systemd/system/nri-cpuset.service"
LINK = "usr/local/bin/nri-cpuset"
SCRIPT = "/opt/nri-cpuset/bin/nri-cpuset"
