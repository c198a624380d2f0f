# NodeResourceTopology, which the topology-aware scheduling working group defines. Leave it out
# where node-feature-discovery or scheduler-plugins has installed it already.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: noderesourcetopologies.topology.node.k8s.io
  annotations:
    api-approved.kubernetes.io: https://github.com/kubernetes/enhancements/pull/1870
spec:
  group: topology.node.k8s.io
  scope: Cluster
  names:
    kind: NodeResourceTopology
    listKind: NodeResourceTopologyList
    plural: noderesourcetopologies
    singular: noderesourcetopology
    shortNames: [node-res-topo]
  versions:
    - name: v1alpha2
      served: true
      storage: true
      schema:
        openAPIV3Schema:
          description: What each NUMA node of the Node of this name has, and has left.
          type: object
          required: [zones]
          properties:
            apiVersion: {type: string}
            kind: {type: string}
            metadata: {type: object}
            topologyPolicies: {type: array, items: {type: string}}
            attributes: &attributes
              type: array
              items:
                type: object
                required: [name, value]
                properties: {name: {type: string}, value: {type: string}}
            zones:
              type: array
              items:
                type: object
                required: [name, type]
                properties:
                  name: {type: string}
                  type: {type: string}
                  parent: {type: string}
                  attributes: *attributes
                  costs:
                    type: array
                    items:
                      type: object
                      required: [name, value]
                      properties: {name: {type: string}, value: {type: integer, format: int64}}
                  resources:
                    type: array
                    items:
                      type: object
                      required: [name, capacity, allocatable, available]
                      properties:
                        name: {type: string}
                        capacity: &quantity
                          anyOf: [{type: integer}, {type: string}]
                          x-kubernetes-int-or-string: true
                          pattern: '^[+-]?([0-9]+(\.[0-9]*)?|\.[0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][+-]?[0-9]+)?$'
                        allocatable: *quantity
                        available: *quantity
