# In place of prometheus.yml, for a Prometheus in the cluster that may list the namespace's pods.
global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files:
  - alerts.yml

scrape_configs:
  - job_name: kvkeep
    kubernetes_sd_configs:
      - role: pod
        namespaces: { names: [kvkeep] }
        selectors:
          - { role: pod, label: app.kubernetes.io/component=server }
    relabel_configs:
      - { source_labels: [__meta_kubernetes_pod_container_port_name], regex: metrics, action: keep }
      # A node has two server pods during a rollout, so the instance label is the pod name.
      - { source_labels: [__meta_kubernetes_pod_name], target_label: instance }
      - { source_labels: [__meta_kubernetes_pod_node_name], target_label: node }
