# kvkeepd --config kvkeep.yaml. After an edit, `kvkeep restart` creates the pools that are new.
device: cuda:0
metrics_address: 127.0.0.1:9477

# pools:
#   llama:
#     config: /models/Llama-3.1-8B/config.json
#     size: 40GiB
#     host_size: 64GiB
#     disk_dir: /var/cache/kvkeep/llama  # With systemd, /var/cache/kvkeep/USER/llama.
#     disk_size: 500GB
