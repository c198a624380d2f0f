{{/* What the pods that run on every node have in common. */}}
{{- define "nri-cpuset.onEveryNode" -}}
# For workloads' threads, and for kubelet's flags.
hostPID: true
# So as not to wait for the CNI, and to see the node's interfaces.
hostNetwork: true
enableServiceLinks: false
priorityClassName: {{ .Values.priorityClassName | quote }}
imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
nodeSelector: {{ toJson .Values.nodeSelector }}
affinity: {{ toJson .Values.affinity }}
tolerations: {{ toJson .Values.tolerations }}
securityContext:
  runAsUser: 0
  {{- with .Values.seLinuxOptions }}
  seLinuxOptions: {{ toJson . }}
  {{- end }}
{{- end }}

{{/* The variables of every container that acts on a node. */}}
{{- define "nri-cpuset.nodeEnv" -}}
- {name: NRI_CPUSET_READINESS, value: /etc/nri-cpuset/readiness}
- {name: NRI_CPUSET_FIXED_KEYS, value: {{ include "nri-cpuset.fixedKeys" . | fromYaml | toJson | quote }}}
{{- end }}

{{/* The pod's readiness is one line in a file, so that a failed probe's Event has the reason. */}}
{{- define "nri-cpuset.readinessProbe" -}}
readinessProbe:
  exec:
    command:
      - sh
      - -c
      - line=starting; [ ! -e "$NRI_CPUSET_READINESS" ] || read -r line <"$NRI_CPUSET_READINESS"; echo "$line"; [ "$line" = ready ]
  periodSeconds: 5
  timeoutSeconds: 10
  failureThreshold: 1
{{- end }}

{{/*
The volumes and their mounts, for a map from the node's directories to flags: `w` to write, `c` to
create it if it is missing, and `m` if file systems come and go below it.
*/}}
{{- define "nri-cpuset.volumeMounts" -}}
- {name: own, mountPath: /etc/nri-cpuset}
- {name: tmp, mountPath: /tmp}
{{- range $path, $flags := . }}
- name: {{ include "nri-cpuset.volumeName" $path }}
  mountPath: {{ print "/host" $path | quote }}
  readOnly: {{ not (contains "w" $flags) }}
  {{- if contains "m" $flags }}
  mountPropagation: HostToContainer
  {{- end }}
{{- end }}
{{- end }}

{{- define "nri-cpuset.volumes" -}}
- {name: own, emptyDir: {medium: Memory}}
- {name: tmp, emptyDir: {medium: Memory}}
{{- range $path, $flags := . }}
- name: {{ include "nri-cpuset.volumeName" $path }}
  hostPath:
    path: {{ quote $path }}
    type: {{ contains "c" $flags | ternary "DirectoryOrCreate" "Directory" }}
{{- end }}
{{- end }}

{{- define "nri-cpuset.volumeName" -}}
host{{ regexReplaceAll "[^a-z0-9]+" (lower .) "-" | trunc 48 | trimSuffix "-" }}-{{ sha256sum . | trunc 4 }}
{{- end }}
