{{- $name := include "nri-cpuset.name" . }}
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: {{ $name }}-own-node
  labels: {{- include "nri-cpuset.labels" (list . "daemon") | nindent 4 }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - apiGroups: [""]
        apiVersions: [v1]
        operations: [CREATE, UPDATE, DELETE]
        resources: [pods, pods/status, nodes, events]
      - apiGroups: [topology.node.k8s.io]
        apiVersions: ["*"]
        operations: [CREATE, UPDATE, DELETE]
        resources: [noderesourcetopologies]
  matchConditions:
    - name: is-the-daemon
      expression: request.userInfo.username == 'system:serviceaccount:{{ .Release.Namespace }}:{{ $name }}'
  variables:
    - name: node
      expression: request.userInfo.?extra[?'authentication.kubernetes.io/node-name'][?0].orValue('')
    - name: kind
      expression: request.resource.resource
    - name: versions
      expression: "[dyn(object), dyn(oldObject)].filter(each, each != null)"
    - name: labels
      expression: variables.versions.map(each, each.metadata.?labels.orValue({}))
    - name: annotations
      expression: variables.versions.map(each, each.metadata.?annotations.orValue({}))
    - name: updatesPodOrNode
      expression: request.operation == 'UPDATE' && variables.kind in ['pods', 'nodes']
  validations:
    - expression: >-
        variables.node != '' && variables.versions.all(each, variables.node == (
          variables.kind == 'pods' ? each.spec.?nodeName.orValue('') :
          variables.kind == 'events' ? each.?source.?host.orValue('') : each.metadata.name))
      message: nri-cpuset may write only what belongs to the node of its own pod
      reason: Forbidden
    - expression: >-
        !variables.updatesPodOrNode || (
          variables.labels.all(a, variables.labels.all(b, a.all(key,
            (variables.kind == 'nodes' && key == 'nri-cpuset/active') || (key in b && a[key] == b[key]))))
          && variables.annotations.all(a, variables.annotations.all(b, a.all(key,
            key.startsWith('status.nri-cpuset/') || (key in b && a[key] == b[key])))))
      message: nri-cpuset may change only its own labels and annotations
      reason: Forbidden
    - expression: >-
        !variables.updatesPodOrNode || (
          variables.versions[0].spec == variables.versions[1].spec
          && variables.versions[0].metadata.?finalizers == variables.versions[1].metadata.?finalizers
          && variables.versions[0].metadata.?ownerReferences == variables.versions[1].metadata.?ownerReferences)
      message: nri-cpuset may not change a spec, finalizers or owners
      reason: Forbidden
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: {{ $name }}-own-node
  labels: {{- include "nri-cpuset.labels" (list . "daemon") | nindent 4 }}
spec:
  policyName: {{ $name }}-own-node
  validationActions: [Deny]
