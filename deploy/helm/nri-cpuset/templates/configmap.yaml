apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "nri-cpuset.name" . }}
  namespace: {{ .Release.Namespace }}
  labels: {{- include "nri-cpuset.labels" (list . "daemon") | nindent 4 }}
data:
  {{- range $name, $config := include "nri-cpuset.configs" . | fromJson }}
  {{ $name }}.yaml: | {{- toYaml $config | nindent 4 }}
  {{- end }}
