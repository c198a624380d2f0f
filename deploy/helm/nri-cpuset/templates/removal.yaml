{{- /* These exist only during `helm uninstall`. nri_plugin/chart/removal.py has the order of things. */}}
{{- define "nri-cpuset.removal" -}}
name: {{ include "nri-cpuset.name" (first .) }}-removal
labels: {{- include "nri-cpuset.labels" (list (first .) "removal") | nindent 2 }}
annotations:
  helm.sh/hook: pre-delete
  helm.sh/hook-weight: {{ last . | quote }}
  helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
{{- end }}
{{- $name := include "nri-cpuset.name" . }}
{{- $paths := dict "/etc" "r" "/proc" "w" "/sys" "w" "/sys/fs/cgroup" "w" "/run" "wm" "/var/lib" "wm" }}
{{- $security := include "nri-cpuset.unprivileged" . | fromYaml }}
{{- /* For RPS masks, which an earlier config may have allowed. */}}
{{- $_ := set $security.capabilities "add" (list "NET_ADMIN") }}
apiVersion: v1
kind: ServiceAccount
metadata:
  namespace: {{ .Release.Namespace }}
  {{- include "nri-cpuset.removal" (list . 0) | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  namespace: {{ .Release.Namespace }}
  {{- include "nri-cpuset.removal" (list . 0) | nindent 2 }}
rules:
  - {apiGroups: [""], resources: [pods], verbs: [list]}
  - apiGroups: [apps]
    resources: [daemonsets]
    resourceNames: [{{ $name }}, {{ $name }}-removal]
    verbs: [get, delete]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  {{- include "nri-cpuset.removal" (list . 0) | nindent 2 }}
rules:
  - {apiGroups: [""], resources: [nodes], verbs: [list]}
{{- range list "Role" "ClusterRole" }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ . }}Binding
metadata:
  {{- if eq . "Role" }}
  namespace: {{ $.Release.Namespace }}
  {{- end }}
  {{- include "nri-cpuset.removal" (list $ 1) | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: {{ . }}, name: {{ $name }}-removal}
subjects: [{kind: ServiceAccount, name: {{ $name }}-removal, namespace: {{ $.Release.Namespace }}}]
{{- end }}
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  namespace: {{ .Release.Namespace }}
  {{- include "nri-cpuset.removal" (list . 2) | nindent 2 }}
spec:
  selector:
    matchLabels: {{- include "nri-cpuset.selector" (list . "give-back") | nindent 6 }}
  template:
    metadata:
      labels: {{- include "nri-cpuset.selector" (list . "give-back") | nindent 8 }}
      annotations: {{- include "nri-cpuset.startsWithoutPlugin" . | nindent 8 }}
    spec:
      {{- include "nri-cpuset.onEveryNode" . | nindent 6 }}
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 10
      {{- range $list, $command := dict "initContainers" "check" "containers" "give-back" }}
      {{ $list }}:
        - name: {{ $command }}
          {{- include "nri-cpuset.image" $ | nindent 10 }}
          args: [chart, {{ $command }}{{ if $.Values.removal.force }}, --force{{ end }}]
          env: {{- include "nri-cpuset.nodeEnv" $ | nindent 12 }}
          {{- if eq $list "containers" }}
          {{- include "nri-cpuset.readinessProbe" $ | nindent 10 }}
          {{- end }}
          securityContext: {{ toJson $security }}
          terminationMessagePolicy: FallbackToLogsOnError
          volumeMounts: {{- include "nri-cpuset.volumeMounts" $paths | nindent 12 }}
      {{- end }}
      volumes: {{- include "nri-cpuset.volumes" $paths | nindent 8 }}
---
apiVersion: batch/v1
kind: Job
metadata:
  namespace: {{ .Release.Namespace }}
  {{- include "nri-cpuset.removal" (list . 3) | nindent 2 }}
    helm.sh/hook-output-log-policy: hook-failed
spec:
  backoffLimit: 0
  # Helm leaves a failed one, for its log.
  ttlSecondsAfterFinished: 3600
  template:
    metadata:
      labels: {{- include "nri-cpuset.selector" (list . "removal") | nindent 8 }}
      annotations: {{- include "nri-cpuset.startsWithoutPlugin" . | nindent 8 }}
    spec:
      restartPolicy: Never
      serviceAccountName: {{ $name }}-removal
      imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
      nodeSelector: {{ toJson .Values.nodeSelector }}
      # Every node may have been drained.
      tolerations:
        - {key: node.kubernetes.io/unschedulable, operator: Exists}
        {{- range .Values.tolerations }}
        - {{ toJson . }}
        {{- end }}
      securityContext: {runAsNonRoot: true, runAsUser: 65534}
      containers:
        - name: remove
          {{- include "nri-cpuset.image" . | nindent 10 }}
          args:
            - chart
            - remove
            - {{ .Release.Namespace }}/{{ $name }}
            - --timeout={{ .Values.removal.timeoutSeconds }}
          env: {{- include "nri-cpuset.apiServer" . | nindent 12 }}
          securityContext: {{- include "nri-cpuset.unprivileged" . | nindent 12 }}
          terminationMessagePolicy: FallbackToLogsOnError
