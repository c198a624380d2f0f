{{- if .Values.scheduler.enabled }}
{{- $own := .Values.scheduler }}
{{- $name := printf "%s-scheduler" (include "nri-cpuset.name" .) }}
{{- $labels := include "nri-cpuset.labels" (list . "scheduler") | fromYaml }}
{{- $selector := include "nri-cpuset.selector" (list . "scheduler") | fromYaml }}
{{- $account := list (dict "kind" "ServiceAccount" "name" $name "namespace" .Release.Namespace) }}
{{- $config := .Files.Get "files/scheduler-config.yaml" }}
{{- /* A provider's suffix, such as -eks-1234, is in no image's tag. */}}
{{- $version := regexFind "^v[0-9]+\\.[0-9]+\\.[0-9]+" .Capabilities.KubeVersion.Version }}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace }}
  labels: {{ toJson $labels }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $name }}
  labels: {{ toJson $labels }}
rules:
  - {apiGroups: [""], resources: [pods], verbs: [list, watch]}
  - {apiGroups: [""], resources: [pods/binding], verbs: [create]}
  - {apiGroups: [""], resources: [pods/status], verbs: [patch]}
  - {apiGroups: [topology.node.k8s.io], resources: [noderesourcetopologies], verbs: [list, watch]}
{{- range $suffix, $role := dict "" $name "-core" "system:kube-scheduler" "-volumes" "system:volume-scheduler" }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ $name }}{{ $suffix }}
  labels: {{ toJson $labels }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ quote $role }}}
subjects: {{ toJson $account }}
{{- end }}
---
# Every scheduler of this name shares one lease, whatever its namespace.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: {{ $name }}
  namespace: kube-system
  labels: {{ toJson $labels }}
rules:
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [create]}
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    resourceNames: [nri-cpuset-scheduler]
    verbs: [get, update]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: {{ $name }}
  namespace: kube-system
  labels: {{ toJson $labels }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $name }}}
subjects: {{ toJson $account }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace }}
  labels: {{ toJson $labels }}
data:
  config.yaml: | {{- $config | nindent 4 }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace }}
  labels: {{ toJson $labels }}
spec:
  replicas: {{ $own.replicas }}
  selector:
    matchLabels: {{ toJson $selector }}
  template:
    metadata:
      labels: {{ toJson $labels }}
      annotations:
        checksum/config: {{ sha256sum $config }}
    spec:
      serviceAccountName: {{ $name }}
      imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
      priorityClassName: {{ quote $own.priorityClassName }}
      nodeSelector: {{ toJson $own.nodeSelector }}
      tolerations: {{ toJson $own.tolerations }}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {{ toJson $selector }}
      securityContext: {runAsNonRoot: true, runAsUser: 65534}
      containers:
        # The port that binds pods is on the pod's own loopback, so only kube-scheduler reaches it.
        - name: extender
          {{- include "nri-cpuset.image" . | nindent 10 }}
          args: [scheduler, "--metrics=[::]:9439"]
          env: {{- include "nri-cpuset.apiServer" . | nindent 12 }}
          ports: [{name: metrics, containerPort: 9439}]
          readinessProbe:
            httpGet: {path: /readyz, port: metrics}
            periodSeconds: 5
            timeoutSeconds: 5
          resources: {{ toJson $own.resources }}
          securityContext: {{- include "nri-cpuset.unprivileged" . | nindent 12 }}
          terminationMessagePolicy: FallbackToLogsOnError
        - name: kube-scheduler
          image: {{ printf "%s:%s" $own.image.repository ($own.image.tag | default $version) | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          command: [kube-scheduler, --config=/etc/scheduler/config.yaml, --secure-port=0]
          env: {{- include "nri-cpuset.apiServer" . | nindent 12 }}
          resources: {{ toJson $own.resources }}
          securityContext: {{- include "nri-cpuset.unprivileged" . | nindent 12 }}
          terminationMessagePolicy: FallbackToLogsOnError
          volumeMounts: [{name: config, mountPath: /etc/scheduler, readOnly: true}]
      volumes: [{name: config, configMap: {name: {{ $name }}}}]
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
    matchLabels: {{ toJson $selector }}
  podMetricsEndpoints:
    - port: metrics
      interval: {{ .Values.podMonitor.interval }}
      relabelings:
        - {action: replace, targetLabel: job, replacement: nri-cpuset-scheduler}
{{- end }}
{{- end }}
