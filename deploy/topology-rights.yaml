# Lets a daemon that uses kubelet's credentials publish its node's NodeResourceTopology, and no
# other node's. The chart has rights of its own, and does not need this file.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata: {name: nri-cpuset-nodes-topology}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - apiGroups: [topology.node.k8s.io]
        apiVersions: ["*"]
        resources: [noderesourcetopologies]
        operations: [CREATE, UPDATE, DELETE]
  matchConditions:
    - name: from-a-node
      expression: "'system:nodes' in request.userInfo.groups"
  validations:
    - expression: >-
        request.userInfo.username ==
        'system:node:' + (request.operation == 'DELETE' ? oldObject : object).metadata.name
      message: a node may write only its own NodeResourceTopology
      reason: Forbidden
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata: {name: nri-cpuset-nodes-topology}
spec:
  policyName: nri-cpuset-nodes-topology
  validationActions: [Deny]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: nri-cpuset-nodes-topology}
rules:
  - apiGroups: [topology.node.k8s.io]
    resources: [noderesourcetopologies]
    verbs: [get, list, watch, create, patch, delete]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: nri-cpuset-nodes-topology}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: nri-cpuset-nodes-topology}
subjects: [{apiGroup: rbac.authorization.k8s.io, kind: Group, name: "system:nodes"}]
