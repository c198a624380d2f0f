{{- $features := include "nri-cpuset.features" . | fromJson }}
{{- if and $features.publishTopology .Values.installTopologyCRD }}
{{- $crd := .Files.Get "files/topology-crd.yaml" | fromYaml }}
{{- $present := lookup $crd.apiVersion $crd.kind "" $crd.metadata.name }}
{{- $owner := dig "metadata" "annotations" dict $present }}
{{- $ours := and (eq (get $owner "meta.helm.sh/release-name") .Release.Name) (eq (get $owner "meta.helm.sh/release-namespace") .Release.Namespace) }}
{{- if or (not $present) $ours }}
{{- /* Other programs may have come to use it, and their objects would go with it. */}}
{{- $_ := set $crd.metadata.annotations "helm.sh/resource-policy" "keep" }}
{{ toYaml $crd }}
{{- end }}
{{- end }}
