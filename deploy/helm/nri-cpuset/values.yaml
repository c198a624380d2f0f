# docs/chart.md describes these values, and docs/configuration.md the keys of a config.

image:
  # Where you have pushed the result of `packaging/build image`.
  repository: localhost/nri-cpuset
  # The chart's appVersion, unless you set it.
  tag: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []

# The config of every node. Reserved CPUs and the topology policy are kubelet's, unless set here.
config: {}
#  cpuManagerPolicyOptions: {full-pcpus-only: true}

# Configs for node pools, chosen by the node label nri-cpuset/config. Each key of one replaces the
# same key of `config`.
configs: {}
#  telco:
#    topologyManagerPolicy: single-numa-node
#    allowAnnotations: {quiet: [ran]}

# With publishTopology, install NodeResourceTopology's definition, unless the cluster has one.
installTopologyCRD: true

# Paths on the nodes.
nriSocket: /var/run/nri/nri.sock
kubeletRoot: /var/lib/kubelet
# More directories to read, where kubelet's config is below neither /etc nor kubeletRoot.
extraHostPaths: []

# The API server's own address, where nodes cannot reach the Service `kubernetes`.
apiServer:
  host: ""
  port: 443

metrics:
  # Empty means 127.0.0.1, or with the PodMonitor every IPv4 address of the node.
  host: ""
  port: 9437
# These two need the Prometheus Operator.
podMonitor:
  enabled: false
  interval: 30s
  labels: {}
alerts:
  enabled: false
  labels: {}
# A ConfigMap for Grafana's sidecar.
dashboard:
  enabled: false
  labels:
    grafana_dashboard: "1"

nodeSelector:
  kubernetes.io/os: linux
affinity: {}
tolerations:
  - operator: Exists
priorityClassName: system-node-critical
podAnnotations: {}
podLabels: {}
# The runtime waits 2 s for a reply, so the daemon gets a share of the CPUs and no limit.
resources:
  requests:
    cpu: 250m
    memory: 96Mi
# Linux before 6.2 erases threads' own CPU masks at a resize. This gives the pod SYS_NICE, to put
# them back. Turn it off if no node has such a kernel.
restoreThreadMasks: true
# Such as {type: spc_t}, on nodes that enforce SELinux.
seLinuxOptions: {}
maxUnavailable: 1

removal:
  # Uninstall although exclusive containers are running.
  force: false
  timeoutSeconds: 240

# A second scheduler, for pods with `schedulerName: nri-cpuset`. See docs/scheduler.md.
scheduler:
  # This also sets publishTopology in every config.
  enabled: false
  # One is active, and the others stand by.
  replicas: 1
  # The stock kube-scheduler.
  image:
    repository: registry.k8s.io/kube-scheduler
    # The cluster's version, unless you set it.
    tag: ""
  priorityClassName: system-cluster-critical
  nodeSelector:
    kubernetes.io/os: linux
  tolerations: []
  # For each of its two containers, kube-scheduler and the extender.
  resources:
    requests:
      cpu: 100m
      memory: 128Mi
