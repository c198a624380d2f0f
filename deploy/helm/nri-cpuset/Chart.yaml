apiVersion: v2
name: nri-cpuset
description: Exclusive, topology-aligned, resizable CPUs for Kubernetes containers
type: application
version: 0.2.0
appVersion: 0.2.0
# From 1.30 there are admission policies, and a pod's token names its node.
kubeVersion: ">=1.30.0-0"
