{{/* The stem of every object's name. */}}
{{- define "nri-cpuset.name" -}}
{{- contains .Chart.Name .Release.Name | ternary .Release.Name (printf "%s-%s" .Release.Name .Chart.Name) | trunc 45 | trimSuffix "-" -}}
{{- end }}

{{/* The labels that select one component's pods. Takes (list $ COMPONENT). */}}
{{- define "nri-cpuset.selector" -}}
app.kubernetes.io/name: nri-cpuset
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{/* The labels of one component's objects. Takes (list $ COMPONENT). */}}
{{- define "nri-cpuset.labels" -}}
{{ include "nri-cpuset.selector" . }}
app.kubernetes.io/version: {{ (first .).Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ (first .).Release.Service }}
{{- end }}

{{/* A container's image. */}}
{{- define "nri-cpuset.image" -}}
image: {{ printf "%s:%s" .Values.image.repository (.Values.image.tag | default .Chart.AppVersion) | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
{{- end }}

{{/* A container's securityContext, with no privileges. */}}
{{- define "nri-cpuset.unprivileged" -}}
allowPrivilegeEscalation: false
readOnlyRootFilesystem: true
seccompProfile: {type: RuntimeDefault}
capabilities: {drop: [ALL]}
{{- end }}

{{/* The annotation without which containerd's required_plugins holds a pod back in an outage. */}}
{{- define "nri-cpuset.startsWithoutPlugin" -}}
tolerate-missing-nri-plugins.noderesource.dev: "true"
{{- end }}

{{/* The variables that lead a container to the API server, if the usual ones do not. */}}
{{- define "nri-cpuset.apiServer" -}}
{{- if .Values.apiServer.host -}}
- {name: KUBERNETES_SERVICE_HOST, value: {{ .Values.apiServer.host | quote }}}
- {name: KUBERNETES_SERVICE_PORT, value: {{ .Values.apiServer.port | quote }}}
{{- end }}
{{- end }}

{{/*
The config keys that need a restart, as YAML. They go into the pod's spec, so a change of one is
rolled out node by node. In the ConfigMap, a wrong one would reach every node at once.
*/}}
{{- define "nri-cpuset.fixedKeys" -}}
{{- $host := .Values.metrics.host | default (.Values.podMonitor.enabled | ternary "0.0.0.0" "127.0.0.1") -}}
hostRoot: /host
nriSocket: {{ print "/host" .Values.nriSocket | quote }}
kubeletRoot: {{ .Values.kubeletRoot | quote }}
metricsAddress: {{ printf (contains ":" $host | ternary "[%s]:%d" "%s:%d") $host (int .Values.metrics.port) | quote }}
{{- end }}

{{/* Every config by name, without the fixed keys, as JSON. */}}
{{- define "nri-cpuset.configs" -}}
{{- $all := dict }}
{{- $forScheduler := .Values.scheduler.enabled | ternary (dict "publishTopology" true) dict }}
{{- range $name, $own := merge (dict "default" dict) .Values.configs }}
  {{- $config := dict }}
  {{- range list $.Values.config $own $forScheduler }}
    {{- range $key, $value := . }}
      {{- $_ := set $config $key $value }}
    {{- end }}
  {{- end }}
  {{- $_ := set $all $name $config }}
{{- end }}
{{- toJson $all }}
{{- end }}

{{/*
What any of the configs needs, as JSON: each config key that is true, each annotation that a
namespace may use, and `partitions`.
*/}}
{{- define "nri-cpuset.features" -}}
{{- $features := dict }}
{{- range include "nri-cpuset.configs" . | fromJson }}
  {{- range $key, $value := . }}
    {{- if and $value (ne (toString $value) "off") (has $key (list "publishTopology" "evictRefusedAfter")) }}
      {{- $_ := set $features $key true }}
    {{- end }}
  {{- end }}
  {{- range $annotation, $namespaces := .allowAnnotations }}
    {{- if $namespaces }}
      {{- $_ := set $features $annotation true }}
    {{- end }}
  {{- end }}
  {{- $isolation := .hostIsolation | default "auto" }}
  {{- $strict := get (.cpuManagerPolicyOptions | default dict) "strict-cpu-reservation" | toString | eq "true" }}
  {{- if or (has $isolation (list "partition" "isolated")) (and $strict (eq $isolation "auto")) (get $features "load-balancing") }}
    {{- $_ := set $features "partitions" true }}
  {{- end }}
{{- end }}
{{- toJson $features }}
{{- end }}
