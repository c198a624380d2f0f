{{- $name := include "nri-cpuset.name" . }}
{{- $labels := include "nri-cpuset.labels" (list . "daemon") | fromYaml }}
{{- if .Values.podMonitor.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace }}
  labels: {{ merge dict $labels .Values.podMonitor.labels | toJson }}
spec:
  selector:
    matchLabels: {{- include "nri-cpuset.selector" (list . "daemon") | nindent 6 }}
  podMetricsEndpoints:
    - port: metrics
      interval: {{ .Values.podMonitor.interval }}
      # The metrics' `namespace`, `pod` and `container` are those of the workloads.
      honorLabels: true
      relabelings:
        - {action: replace, targetLabel: job, replacement: nri-cpuset}
        - {action: replace, targetLabel: instance, sourceLabels: [__meta_kubernetes_pod_node_name]}
        # A node's series go on through an update of its pod.
        - {action: labeldrop, regex: namespace|pod|container}
{{- end }}
{{- if .Values.alerts.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace }}
  labels: {{ merge dict $labels .Values.alerts.labels | toJson }}
spec: {{- .Files.Get "files/alerts.yaml" | nindent 2 }}
{{- end }}
{{- if .Values.dashboard.enabled }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $name }}-dashboard
  namespace: {{ .Release.Namespace }}
  labels: {{ merge dict $labels .Values.dashboard.labels | toJson }}
data:
  nri-cpuset.json: | {{- .Files.Get "files/dashboard.json" | nindent 4 }}
{{- end }}
