apiVersion: v1
kind: ConfigMap
metadata:
  name: kvkeep
data:
  # Pools and tiers, as in ../kvkeep.yaml. A model's config.json can be another key here.
  kvkeep.yaml: |
    device: cuda:0
---
# Serves requests. A rollout starts the new pod before the old one exits, and keeps the cache.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: kvkeep-server
spec:
  updateStrategy:
    type: RollingUpdate
    rollingUpdate: { maxSurge: 1, maxUnavailable: 0 }
  # Until it takes over, the old server responds to the new pod's probes. This delay lets it create
  # its CUDA context.
  minReadySeconds: 15
  selector:
    matchLabels: &labels
      app.kubernetes.io/name: kvkeep
      app.kubernetes.io/component: server
  template:
    metadata:
      labels: *labels
    spec:
      nodeSelector:
        kvkeep: enabled
      tolerations:
        - { key: kvkeep, operator: Exists }
        - { key: nvidia.com/gpu, operator: Exists }
      priorityClassName: system-node-critical
      runtimeClassName: nvidia
      # Shutdown writes the disk backlog, and has its own timeout for a stalled disk.
      terminationGracePeriodSeconds: 3600
      automountServiceAccountToken: false
      securityContext:
        runAsUser: 1000
        runAsGroup: 1000
        seccompProfile: { type: RuntimeDefault }
      initContainers:
        # An invalid configuration stops the rollout here, and the old server keeps running.
        - name: check
          image: kvkeep
          args: [--config, /etc/kvkeep/kvkeep.yaml, --check]
          env:
            - { name: NVIDIA_VISIBLE_DEVICES, value: void }
          securityContext: &confined
            runAsNonRoot: true
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts: &mounts
            - { name: sockets, mountPath: /run/kvkeep }
            - { name: disk, mountPath: /var/cache/kvkeep }
            - { name: config, mountPath: /etc/kvkeep, readOnly: true }
      containers:
        - name: server
          image: kvkeep
          args:
            [--role, server, --config, /etc/kvkeep/kvkeep.yaml, --metrics-address, "0.0.0.0:9477"]
          env:
            # The engines' GPU. A request for nvidia.com/gpu would assign this pod an exclusive GPU.
            - { name: NVIDIA_VISIBLE_DEVICES, value: "0" }
          ports:
            - { name: metrics, containerPort: 9477 }
          startupProbe:
            exec: &status
              command: [kvkeep, status]
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 60
          readinessProbe:
            exec: *status
            timeoutSeconds: 5
          livenessProbe:
            exec: *status
            periodSeconds: 20
            timeoutSeconds: 15
          # Add a host tier's size to the memory. A CPU limit would stall steps.
          resources:
            requests: { cpu: "2", memory: 2Gi }
          securityContext: *confined
          volumeMounts: *mounts
      volumes:
        - name: sockets
          hostPath: { path: /run/kvkeep, type: Directory }
        - name: disk
          hostPath: { path: /var/cache/kvkeep, type: Directory }
        - name: config
          configMap: { name: kvkeep }
