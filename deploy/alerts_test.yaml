# promtool test rules deploy/alerts_test.yaml
rule_files: [alerts.yaml]
evaluation_interval: 1m
tests:
  - name: a daemon that stays down alerts, and one that restarts does not
    interval: 1m
    input_series:
      - {series: 'up{instance="bad",job="nri-cpuset"}', values: 0x20}
      - {series: 'up{instance="good",job="nri-cpuset"}', values: 1x7 0 0 1x10}
    alert_rule_test:
      - eval_time: 10m
        alertname: NriCpusetDown
        exp_alerts:
          - exp_labels: {instance: bad, job: nri-cpuset, severity: critical}
            exp_annotations:
              summary: "nri-cpuset on bad does not answer."
              description: "New pods may start unpinned. See `systemctl status nri-cpuset`."
  - name: a lasting disconnection alerts, and a restart of the runtime does not
    interval: 1m
    input_series:
      - {series: 'nri_cpuset_connected{instance="bad"}', values: 0x20}
      - {series: 'nri_cpuset_connected{instance="good"}', values: 1x9 0 1x10}
    alert_rule_test:
      - eval_time: 10m
        alertname: NriCpusetDisconnected
        exp_alerts:
          - exp_labels: {instance: bad, severity: critical}
            exp_annotations:
              summary: "nri-cpuset on bad is not connected to the runtime."
              description: "New pods start unpinned. Run `nri-cpuset doctor`."
  - name: an overlap that lasts alerts, and one that is repaired does not
    interval: 1m
    input_series:
      - {series: 'nri_cpuset_overlapping_cpus{instance="bad"}', values: 4x20}
      - {series: 'nri_cpuset_overlapping_cpus{instance="good"}', values: 0x9 4 0x10}
    alert_rule_test:
      - eval_time: 10m
        alertname: NriCpusetOverlap
        exp_alerts:
          - exp_labels: {instance: bad, severity: critical}
            exp_annotations:
              summary: "Other containers may run on 4 exclusive CPUs on bad."
              description: "Repairs do not last. See `nri-cpuset events --kind drift_repaired`."
  - name: a long refusal alerts, and a short one or a notice does not
    interval: 1m
    input_series:
      - {series: 'nri_cpuset_container_refused_seconds{instance="bad",namespace="data",pod="db",container="app",operation="create",reason="NotEnoughCPUs"}', values: 0+60x20}
      - {series: 'nri_cpuset_container_refused_seconds{instance="good",namespace="data",pod="db",container="app",operation="create",reason="NotEnoughCPUs"}', values: _x8 0+60x10}
      - {series: 'nri_cpuset_container_refused_seconds{instance="notice",namespace="data",pod="db",container="app",operation="create",reason="ScaleDownDelay"}', values: 0+60x20}
    alert_rule_test:
      - eval_time: 10m
        alertname: NriCpusetContainerRefused
        exp_alerts:
          - exp_labels: {instance: bad, namespace: data, pod: db, container: app, operation: create, severity: warning}
            exp_annotations:
              summary: "data/db/app: create is refused on bad."
              description: "The pod stays bound to this node. `nri-cpuset explain` says what would fit."
  - name: containers that stay degraded alert, and one soon promoted does not
    interval: 1m
    input_series:
      - {series: 'nri_cpuset_degraded_containers{instance="bad"}', values: 2x30}
      - {series: 'nri_cpuset_degraded_containers{instance="good"}', values: 0x15 1x6 0x10}
      - {series: 'nri_cpuset_managed_interrupt_containers{instance="bad"}', values: 1x30}
      - {series: 'nri_cpuset_degraded_containers{instance="managed"}', values: 2x30}
      - {series: 'nri_cpuset_managed_interrupt_containers{instance="managed"}', values: 2x30}
    alert_rule_test:
      - eval_time: 20m
        alertname: NriCpusetContainersDegraded
        exp_alerts:
          - exp_labels: {instance: bad, severity: warning}
            exp_annotations:
              summary: "2 containers on bad do not run as promised."
              description: "`nri-cpuset status` lists them."
  - name: an annotation that stays unmet alerts, and a write that is soon accepted does not
    interval: 1m
    input_series:
      - {series: 'nri_cpuset_unmet_annotations{instance="bad",annotation="quiet"}', values: 2x12}
      - {series: 'nri_cpuset_unmet_annotations{instance="good",annotation="quiet"}', values: 0x8 1x2 0}
    alert_rule_test:
      - eval_time: 10m
        alertname: NriCpusetAnnotationUnmet
        exp_alerts:
          - exp_labels: {instance: bad, annotation: quiet, severity: warning}
            exp_annotations:
              summary: "2 containers on bad go without nri-cpuset/quiet."
              description: "`nri-cpuset status` says what the host does not do."
  - name: host daemons that stay on exclusive CPUs alert, and a brief full node does not
    interval: 1m
    input_series:
      - {series: 'nri_cpuset_host_lent_cpus{instance="bad"}', values: 2x20}
      - {series: 'nri_cpuset_host_lent_cpus{instance="good"}', values: 0x12 2x8}
    alert_rule_test:
      - eval_time: 18m
        alertname: NriCpusetHostOnExclusiveCpus
        exp_alerts:
          - exp_labels: {instance: bad, severity: warning}
            exp_annotations:
              summary: "Host daemons on bad stay on 2 exclusive CPUs."
              description: "They would starve on fewer. `nri-cpuset doctor` says how many to reserve."
  - name: repeated repairs alert, and a few do not
    interval: 1m
    input_series:
      - {series: 'nri_cpuset_drift_repairs_total{instance="bad"}', values: 0+5x30}
      - {series: 'nri_cpuset_drift_repairs_total{instance="good"}', values: 0x15 3x15}
    alert_rule_test:
      - eval_time: 20m
        alertname: NriCpusetDrift
        exp_alerts:
          - exp_labels: {instance: bad, severity: warning}
            exp_annotations:
              summary: "Something on bad keeps changing our settings."
              description: "Look for another CPU manager, tuned, or a systemd drop-in."
  - name: a stalled self-check alerts, unless the daemon stands by
    interval: 1m
    input_series:
      - {series: 'nri_cpuset_last_self_check_timestamp_seconds{instance="bad"}', values: 0x20}
      - {series: 'nri_cpuset_connected{instance="bad"}', values: 1x20}
      - {series: 'nri_cpuset_standby{instance="bad"}', values: 0x20}
      - {series: 'nri_cpuset_last_self_check_timestamp_seconds{instance="good"}', values: 0+60x20}
      - {series: 'nri_cpuset_connected{instance="good"}', values: 1x20}
      - {series: 'nri_cpuset_standby{instance="good"}', values: 0x20}
      - {series: 'nri_cpuset_last_self_check_timestamp_seconds{instance="waiting"}', values: 0x20}
      - {series: 'nri_cpuset_connected{instance="waiting"}', values: 1x20}
      - {series: 'nri_cpuset_standby{instance="waiting"}', values: 1x20}
    alert_rule_test:
      - eval_time: 10m
        alertname: NriCpusetSelfCheckStalled
        exp_alerts:
          - exp_labels: {instance: bad, severity: warning}
            exp_annotations:
              summary: "nri-cpuset on bad has stopped checking its cgroups."
              description: "Drift goes unseen. See `journalctl -u nri-cpuset`."
  - name: one reply slower than a second alerts
    interval: 1m
    input_series:
      - {series: 'nri_cpuset_request_duration_seconds_count{instance="bad",method="CreateContainer"}', values: 0+10x20}
      - {series: 'nri_cpuset_request_duration_seconds_bucket{instance="bad",method="CreateContainer",le="1.0"}', values: 0+10x4 49+10x15}
      - {series: 'nri_cpuset_request_duration_seconds_count{instance="good",method="CreateContainer"}', values: 0+10x20}
      - {series: 'nri_cpuset_request_duration_seconds_bucket{instance="good",method="CreateContainer",le="1.0"}', values: 0+10x20}
    alert_rule_test:
      - eval_time: 10m
        alertname: NriCpusetSlowReplies
        exp_alerts:
          - exp_labels: {instance: bad, severity: warning}
            exp_annotations:
              summary: "nri-cpuset on bad took over 1 s to reply."
              description: "After 2 s the runtime goes on without it. Check the load on the node."
  - name: requests beyond the pool alert, and a pool just full does not
    interval: 1m
    input_series:
      - {series: 'nri_cpuset_shared_requested_cpus{instance="bad"}', values: 9x30}
      - {series: 'nri_cpuset_shared_cpus{instance="bad"}', values: 8x30}
      - {series: 'nri_cpuset_shared_requested_cpus{instance="good"}', values: 8x30}
      - {series: 'nri_cpuset_shared_cpus{instance="good"}', values: 8x30}
    alert_rule_test:
      - eval_time: 20m
        alertname: NriCpusetSharedPoolOversubscribed
        exp_alerts:
          - exp_labels: {instance: bad, severity: warning}
            exp_annotations:
              summary: "The shared pool on bad is smaller than its containers' requests."
              description: "The scheduler counts CPUs that the pool lacks. Compare reserved and isolated CPUs with kubelet's."
  - name: a config left broken alerts, and one soon mended does not
    interval: 1m
    input_series:
      - {series: 'nri_cpuset_config_rejected{instance="bad"}', values: 1x20}
      - {series: 'nri_cpuset_config_rejected{instance="good"}', values: 0x8 1 1 0x10}
    alert_rule_test:
      - eval_time: 10m
        alertname: NriCpusetConfigRejected
        exp_alerts:
          - exp_labels: {instance: bad, severity: warning}
            exp_annotations:
              summary: "nri-cpuset on bad rejected its config."
              description: "The old one is in force, but a restart would fail. Run `nri-cpuset doctor`."
  - name: a failing disk alerts
    interval: 1m
    input_series:
      - {series: 'nri_cpuset_store_failing{instance="bad"}', values: 0x30}
      - {series: 'nri_cpuset_history_failing{instance="bad"}', values: 1x30}
      - {series: 'nri_cpuset_store_failing{instance="good"}', values: 0x30}
      - {series: 'nri_cpuset_history_failing{instance="good"}', values: 0x30}
    alert_rule_test:
      - eval_time: 20m
        alertname: NriCpusetCannotWrite
        exp_alerts:
          - exp_labels: {instance: bad, severity: warning}
            exp_annotations:
              summary: "nri-cpuset on bad cannot write its state or history."
              description: "It carries on from memory. Check the disks of runDir and stateDir."
  - name: a handover left unfinished alerts
    interval: 1m
    input_series:
      - {series: 'nri_cpuset_standby{instance="bad"}', values: 1x90}
      - {series: 'nri_cpuset_standby{instance="good"}', values: 1x30 0x60}
    alert_rule_test:
      - eval_time: 70m
        alertname: NriCpusetStandingBy
        exp_alerts:
          - exp_labels: {instance: bad, severity: info}
            exp_annotations:
              summary: "nri-cpuset on bad is standing by."
              description: "kubelet's static CPU manager policy is still in charge."
  - name: an API server that stays away alerts, and its restart does not
    interval: 1m
    input_series:
      - {series: 'nri_cpuset_api_failing{instance="bad"}', values: 1x20}
      - {series: 'nri_cpuset_api_failing{instance="good"}', values: 0x12 1x5 0x2}
    alert_rule_test:
      - eval_time: 15m
        alertname: NriCpusetApiFailing
        exp_alerts:
          - exp_labels: {instance: bad, severity: warning}
            exp_annotations:
              summary: "nri-cpuset on bad cannot use the Kubernetes API."
              description: "Pods are still pinned, one container at a time. Run `nri-cpuset doctor`."
  - name: specs that keep coming late alert, unless the server is known to be away
    interval: 1m
    input_series:
      - {series: 'nri_cpuset_api_late_pods_total{instance="bad"}', values: 0+1x20}
      - {series: 'nri_cpuset_api_failing{instance="bad"}', values: 0x20}
      - {series: 'nri_cpuset_api_late_pods_total{instance="away"}', values: 0+1x20}
      - {series: 'nri_cpuset_api_failing{instance="away"}', values: 1x20}
      - {series: 'nri_cpuset_api_late_pods_total{instance="good"}', values: 0x10 2x10}
      - {series: 'nri_cpuset_api_failing{instance="good"}', values: 0x20}
    alert_rule_test:
      - eval_time: 15m
        alertname: NriCpusetApiSlow
        exp_alerts:
          - exp_labels: {instance: bad, severity: warning}
            exp_annotations:
              summary: "Pods start on bad before nri-cpuset has their specs."
              description: "They are not admitted whole. Check the API server's load, and nodeName."
  - name: a scheduler without a ready extender alerts, and one with a spare does not
    interval: 1m
    input_series:
      - {series: 'up{cluster="down",instance="a",job="nri-cpuset-scheduler"}', values: 0x20}
      - {series: 'up{cluster="blind",instance="a",job="nri-cpuset-scheduler"}', values: 1x20}
      - {series: 'nri_cpuset_scheduler_ready{cluster="blind",instance="a",job="nri-cpuset-scheduler"}', values: 0x20}
      - {series: 'up{cluster="good",instance="a",job="nri-cpuset-scheduler"}', values: 0x20}
      - {series: 'up{cluster="good",instance="b",job="nri-cpuset-scheduler"}', values: 1x20}
      - {series: 'nri_cpuset_scheduler_ready{cluster="good",instance="b",job="nri-cpuset-scheduler"}', values: 1x20}
    alert_rule_test:
      - eval_time: 10m
        alertname: NriCpusetSchedulerDown
        exp_alerts:
          - exp_labels: {cluster: down, job: nri-cpuset-scheduler, severity: critical}
            exp_annotations: &scheduler-down
              summary: "No extender of the scheduler nri-cpuset is ready."
              description: "Its pods stay unscheduled. The extender's /readyz and its log say why."
          - exp_labels: {cluster: blind, job: nri-cpuset-scheduler, severity: critical}
            exp_annotations: *scheduler-down
  - name: pods that go on fitting nowhere alert, and a short wait does not
    interval: 1m
    input_series:
      - {series: 'nri_cpuset_scheduler_waiting_pods{cluster="bad",instance="a"}', values: 2x20}
      - {series: 'nri_cpuset_scheduler_waiting_pods{cluster="good",instance="a"}', values: 0x12 2x8}
    alert_rule_test:
      - eval_time: 18m
        alertname: NriCpusetPodsFitNowhere
        exp_alerts:
          - exp_labels: {cluster: bad, severity: warning}
            exp_annotations:
              summary: "Pods fit no node, though some have enough CPUs in all."
              description: "Run `nri-cpuset nodes`, and see the pods' FailedScheduling events."
