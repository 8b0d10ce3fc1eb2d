# Holds a node's cache, which is freed with this pod, so it has no rolling update or liveness probe.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: kvkeep-keeper
spec:
  updateStrategy:
    type: OnDelete
  selector:
    matchLabels: &labels
      app.kubernetes.io/name: kvkeep
      app.kubernetes.io/component: keeper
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
      # If no server has written the disk backlog, a stop starts one here, which needs the GPU.
      runtimeClassName: nvidia
      terminationGracePeriodSeconds: 3600
      automountServiceAccountToken: false
      securityContext:
        runAsUser: 1000
        runAsGroup: 1000
        seccompProfile: { type: RuntimeDefault }
      initContainers:
        # The kubelet creates a hostPath directory that is owned by root.
        - name: own-folders
          image: kvkeep
          command: [install, -d, -o, "1000", -g, "1000", -m, "700", /run/kvkeep, /var/cache/kvkeep]
          env:
            - { name: NVIDIA_VISIBLE_DEVICES, value: void }
          securityContext:
            runAsUser: 0
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL], add: [CHOWN, FOWNER] }
          volumeMounts:
            - { name: sockets, mountPath: /run/kvkeep }
            - { name: disk, mountPath: /var/cache/kvkeep }
      containers:
        - name: keeper
          image: kvkeep
          args: [--role, keeper]
          env:
            - { name: NVIDIA_VISIBLE_DEVICES, value: "0" } # Must equal the server's value.
          readinessProbe:
            exec:
              command: [test, -S, /run/kvkeep/keeper.sock]
          resources:
            requests: { cpu: 10m, memory: 32Mi }
          securityContext:
            runAsNonRoot: true
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: sockets, mountPath: /run/kvkeep }
            - { name: disk, mountPath: /var/cache/kvkeep }
      volumes:
        - name: sockets
          hostPath: { path: /run/kvkeep, type: DirectoryOrCreate }
        - name: disk
          hostPath: { path: /var/cache/kvkeep, type: DirectoryOrCreate }
