apiVersion: v1
kind: Namespace
metadata:
  name: kvkeep
  labels:
    # The stricter levels forbid hostPath, through which the pods of a node share the sockets.
    pod-security.kubernetes.io/enforce: privileged
---
# Outside kube-system, GKE admits a pod of this priority class only if a quota covers it.
apiVersion: v1
kind: ResourceQuota
metadata:
  name: critical-pods
spec:
  hard:
    pods: "1G"
  scopeSelector:
    matchExpressions:
      - { scopeName: PriorityClass, operator: In, values: [system-node-critical] }
