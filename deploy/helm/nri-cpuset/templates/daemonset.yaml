{{- $features := include "nri-cpuset.features" . | fromJson }}
{{- $paths := dict }}
{{- range .Values.extraHostPaths }}
  {{- $_ := set $paths . "cm" }}
{{- end }}
{{- /* kubelet's and the runtime's settings, the machine, and the sockets. */}}
{{- $_ := merge $paths (dict "/etc" "r" "/usr" "r" "/proc" "r" "/sys" "r" "/run/dbus" "c") }}
{{- $_ := set $paths "/var/lib/kubelet/device-plugins" "c" }}
{{- $_ := set $paths (dir .Values.nriSocket) "c" }}
{{- $_ := set $paths .Values.kubeletRoot "m" }}
{{- /* Not /run/systemd/system, which would make a node without systemd look as if it had one. */}}
{{- range list "/run/systemd" "/run/nri-cpuset" "/var/lib/nri-cpuset" }}
  {{- $_ := set $paths . "wc" }}
{{- end }}
{{- $_ := set $paths "/sys/fs/cgroup" "w" }}
{{- if or $features.quiet (get $features "own-interrupts") }}
  {{- $_ := set $paths "/proc/irq" "w" }}
  {{- /* irqbalance makes its socket's directory anew at each start. */}}
  {{- $_ := set $paths "/run" "m" }}
{{- end }}
{{- if $features.quiet }}
  {{- $_ := set $paths "/sys/devices" "w" }}
{{- else if or $features.governor (get $features "max-wakeup-latency") }}
  {{- $_ := set $paths "/sys/devices/system/cpu" "w" }}
{{- end }}
{{- $security := include "nri-cpuset.unprivileged" . | fromYaml }}
{{- $added := .Values.restoreThreadMasks | ternary (list "SYS_NICE") list }}
{{- if $features.quiet }}
  {{- /* For RPS. */}}
  {{- $added = append $added "NET_ADMIN" }}
{{- end }}
{{- if $features.partitions }}
  {{- $added = append $added "SYS_ADMIN" }}
  {{- /* Kubernetes counts that capability as escalation. */}}
  {{- $_ := unset $security "allowPrivilegeEscalation" }}
{{- end }}
{{- with $added }}
  {{- $_ := set $security.capabilities "add" . }}
{{- end }}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: {{ include "nri-cpuset.name" . }}
  namespace: {{ .Release.Namespace }}
  labels: {{- include "nri-cpuset.labels" (list . "daemon") | nindent 4 }}
spec:
  selector:
    matchLabels: {{- include "nri-cpuset.selector" (list . "daemon") | nindent 6 }}
  # A second pod could not be ready beside the first, and on a full node it would preempt.
  updateStrategy:
    type: RollingUpdate
    rollingUpdate: {maxSurge: 0, maxUnavailable: {{ toJson .Values.maxUnavailable }}}
  minReadySeconds: 10
  template:
    metadata:
      labels:
        {{- include "nri-cpuset.selector" (list . "daemon") | nindent 8 }}
        {{- with .Values.podLabels }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
      annotations:
        {{- include "nri-cpuset.startsWithoutPlugin" . | nindent 8 }}
        {{- with .Values.podAnnotations }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
    spec:
      {{- include "nri-cpuset.onEveryNode" . | nindent 6 }}
      serviceAccountName: {{ include "nri-cpuset.name" . }}
      containers:
        - name: nri-cpuset
          {{- include "nri-cpuset.image" . | nindent 10 }}
          args: [chart, supervise]
          env:
            - {name: NODE_NAME, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
            {{- include "nri-cpuset.nodeEnv" . | nindent 12 }}
            {{- include "nri-cpuset.apiServer" . | nindent 12 }}
          {{- if or .Values.podMonitor.enabled .Values.metrics.host }}
          ports: [{name: metrics, containerPort: {{ .Values.metrics.port }}}]
          {{- end }}
          {{- include "nri-cpuset.readinessProbe" . | nindent 10 }}
          # The supervisor restarts a stuck daemon. This is for a stuck supervisor.
          livenessProbe:
            exec:
              command: [sh, -c, 'find "$NRI_CPUSET_READINESS" -mmin -3 | grep -q .']
            initialDelaySeconds: 60
            periodSeconds: 60
            timeoutSeconds: 10
          resources: {{ toJson .Values.resources }}
          securityContext: {{ toJson $security }}
          terminationMessagePolicy: FallbackToLogsOnError
          volumeMounts:
            - {name: configs, mountPath: /etc/nri-cpuset-configs, readOnly: true}
            {{- include "nri-cpuset.volumeMounts" $paths | nindent 12 }}
      volumes:
        - {name: configs, configMap: {name: {{ include "nri-cpuset.name" . }}}}
        {{- include "nri-cpuset.volumes" $paths | nindent 8 }}
