# kubectl label node NODE kvkeep=enabled
# kubectl taint node NODE kvkeep=enabled:NoSchedule
# kubectl apply -k deploy/kubernetes
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: kvkeep
resources:
  - namespace.yaml
  - keeper.yaml
  - server.yaml
images:
  - name: kvkeep
    newName: registry.example.com/kvkeep
    newTag: 0.3.0
