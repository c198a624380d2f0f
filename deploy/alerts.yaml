# Prometheus alerting rules. They expect the scrape job to be called nri-cpuset.
groups:
  - name: nri-cpuset
    rules:
      - alert: NriCpusetDown
        expr: up{job="nri-cpuset"} == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: nri-cpuset on {{ $labels.instance }} does not answer.
          description: New pods may start unpinned. See `systemctl status nri-cpuset`.
      - alert: NriCpusetDisconnected
        expr: nri_cpuset_connected == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: nri-cpuset on {{ $labels.instance }} is not connected to the runtime.
          description: New pods start unpinned. Run `nri-cpuset doctor`.
      - alert: NriCpusetOverlap
        expr: nri_cpuset_overlapping_cpus > 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: Other containers may run on {{ $value }} exclusive CPUs on {{ $labels.instance }}.
          description: Repairs do not last. See `nri-cpuset events --kind drift_repaired`.
      - alert: NriCpusetContainerRefused
        # The reason can change while the refusal stands. A shrink under notice ends by itself.
        expr: max without (reason) (nri_cpuset_container_refused_seconds{reason!="ScaleDownDelay"}) > 300
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.pod }}/{{ $labels.container }}: {{ $labels.operation }} is refused on {{ $labels.instance }}."
          description: The pod stays bound to this node. `nri-cpuset explain` says what would fit.
      - alert: NriCpusetContainersDegraded
        # Most quiet containers have a managed interrupt, about which nothing can be done at once.
        expr: >-
          nri_cpuset_degraded_containers > 0
          unless nri_cpuset_degraded_containers == nri_cpuset_managed_interrupt_containers
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} containers on {{ $labels.instance }} do not run as promised."
          description: "`nri-cpuset status` lists them."
      - alert: NriCpusetAnnotationUnmet
        expr: nri_cpuset_unmet_annotations > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} containers on {{ $labels.instance }} go without nri-cpuset/{{ $labels.annotation }}."
          description: "`nri-cpuset status` says what the host does not do."
      - alert: NriCpusetHostOnExclusiveCpus
        expr: nri_cpuset_host_lent_cpus > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Host daemons on {{ $labels.instance }} stay on {{ $value }} exclusive CPUs.
          description: They would starve on fewer. `nri-cpuset doctor` says how many to reserve.
      - alert: NriCpusetDrift
        expr: increase(nri_cpuset_drift_repairs_total[15m]) > 10
        labels: {severity: warning}
        annotations:
          summary: Something on {{ $labels.instance }} keeps changing our settings.
          description: Look for another CPU manager, tuned, or a systemd drop-in.
      - alert: NriCpusetSelfCheckStalled
        expr: >-
          time() - nri_cpuset_last_self_check_timestamp_seconds > 120
          and nri_cpuset_connected == 1 and nri_cpuset_standby == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: nri-cpuset on {{ $labels.instance }} has stopped checking its cgroups.
          description: Drift goes unseen. See `journalctl -u nri-cpuset`.
      - alert: NriCpusetSlowReplies
        expr: >-
          sum without (method) (
            increase(nri_cpuset_request_duration_seconds_count[10m])
            - ignoring (le) increase(nri_cpuset_request_duration_seconds_bucket{le=~"1|1.0"}[10m])
          ) > 0
        labels: {severity: warning}
        annotations:
          summary: nri-cpuset on {{ $labels.instance }} took over 1 s to reply.
          description: After 2 s the runtime goes on without it. Check the load on the node.
      - alert: NriCpusetSharedPoolOversubscribed
        expr: nri_cpuset_shared_requested_cpus > nri_cpuset_shared_cpus
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The shared pool on {{ $labels.instance }} is smaller than its containers' requests.
          description: The scheduler counts CPUs that the pool lacks. Compare reserved and isolated CPUs with kubelet's.
      - alert: NriCpusetConfigRejected
        expr: nri_cpuset_config_rejected == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: nri-cpuset on {{ $labels.instance }} rejected its config.
          description: The old one is in force, but a restart would fail. Run `nri-cpuset doctor`.
      - alert: NriCpusetCannotWrite
        expr: nri_cpuset_store_failing + nri_cpuset_history_failing > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: nri-cpuset on {{ $labels.instance }} cannot write its state or history.
          description: It carries on from memory. Check the disks of runDir and stateDir.
      - alert: NriCpusetApiFailing
        expr: nri_cpuset_api_failing == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: nri-cpuset on {{ $labels.instance }} cannot use the Kubernetes API.
          description: Pods are still pinned, one container at a time. Run `nri-cpuset doctor`.
      - alert: NriCpusetApiSlow
        expr: increase(nri_cpuset_api_late_pods_total[15m]) > 5 and nri_cpuset_api_failing == 0
        labels: {severity: warning}
        annotations:
          summary: Pods start on {{ $labels.instance }} before nri-cpuset has their specs.
          description: They are not admitted whole. Check the API server's load, and nodeName.
      - alert: NriCpusetStandingBy
        expr: nri_cpuset_standby == 1
        for: 1h
        labels: {severity: info}
        annotations:
          summary: nri-cpuset on {{ $labels.instance }} is standing by.
          description: kubelet's static CPU manager policy is still in charge.
  - name: nri-cpuset-scheduler
    rules:
      - alert: NriCpusetSchedulerDown
        expr: max without (instance, pod) (nri_cpuset_scheduler_ready or up{job="nri-cpuset-scheduler"} * 0) == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: No extender of the scheduler nri-cpuset is ready.
          description: Its pods stay unscheduled. The extender's /readyz and its log say why.
      - alert: NriCpusetPodsFitNowhere
        expr: max without (instance, pod) (nri_cpuset_scheduler_waiting_pods) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Pods fit no node, though some have enough CPUs in all.
          description: Run `nri-cpuset nodes`, and see the pods' FailedScheduling events.
