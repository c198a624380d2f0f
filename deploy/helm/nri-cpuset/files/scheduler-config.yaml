apiVersion: kubescheduler.config.k8s.io/v1
kind: KubeSchedulerConfiguration
leaderElection:
  leaderElect: true
  resourceName: nri-cpuset-scheduler
  resourceNamespace: kube-system
percentageOfNodesToScore: 100
podMaxBackoffSeconds: 5
profiles:
- schedulerName: nri-cpuset
extenders:
- urlPrefix: http://127.0.0.1:9438
  filterVerb: filter
  preemptVerb: preempt
  bindVerb: bind
  nodeCacheCapable: true
  ignorable: false
  httpTimeout: 30s
