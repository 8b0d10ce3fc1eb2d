# The settings that an engine's pod needs to use its node's daemon. Copy them into your pod spec.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: engine
  namespace: kvkeep
spec:
  selector:
    matchLabels: &labels
      app.kubernetes.io/name: engine
  template:
    metadata:
      labels: *labels
    spec:
      nodeSelector:
        kvkeep: enabled
      tolerations:
        - { key: kvkeep, operator: Exists }
        - { key: nvidia.com/gpu, operator: Exists }
      runtimeClassName: nvidia
      securityContext:
        runAsUser: 1000 # Must equal the daemon's value.
      containers:
        - name: engine
          image: registry.example.com/engine # With the wheel installed.
          env:
            - { name: KVKEEP_RUNTIME_DIR, value: /run/kvkeep }
            - { name: NVIDIA_VISIBLE_DEVICES, value: "0" } # Must equal the daemon's value.
          volumeMounts:
            - { name: sockets, mountPath: /run/kvkeep }
      volumes:
        - name: sockets
          hostPath: { path: /run/kvkeep, type: Directory }
