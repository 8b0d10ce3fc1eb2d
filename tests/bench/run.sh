# Implements `./run bench [NAME...]`. Results are also written to build/*.json.
# shellcheck shell=bash

benchmark_steps() {
  install_requirements "$venv" tests/requirements.txt
  install_vllm || log_info "vLLM could not be installed"
  python tests/bench/steps/main.py --json build/steps.json
}

benchmark_kernels() {
  python tests/bench/kernels/main.py --json build/kernels.json
  [[ -z $(get_gpu_architecture) ]] ||
    python tests/bench/kernels/plot.py build/kernels.json build/kernels.svg
}

benchmark_tiers() {
  install_packages fio
  python tests/bench/tiers.py
}

benchmark_peers() {
  install_packages iproute2 openssl ucx-utils
  local options=()
  ((EUID == 0)) || options=(--loopback) # Network namespaces need root.
  python tests/bench/peers.py --json build/peers.json "${options[@]}"
}

benchmark_cli() { python tests/bench/cli.py --json build/cli.json; }

benchmark_recovery() { python tests/bench/recovery.py; }

benchmark_engines() {
  install_requirements "$venv" tests/requirements-engines.txt
  python tests/bench/engines/main.py --json build/engines.json
}

benchmark_vllm() {
  python tests/bench/vllm/copies.py
  install_vllm
  PYTHONPATH=$PWD/build/python:$PYTHONPATH build/vllm-venv/bin/python tests/bench/vllm/main.py \
    --json build/vllm.json
}

names=(steps kernels tiers peers cli)
[[ -z $(get_gpu_architecture) ]] || names+=(recovery engines vllm)
(($# == 0)) || names=("$@")
for name in "${names[@]}"; do
  declare -F "benchmark_$name" >/dev/null || { print_usage >&2 && exit 2; }
done

build_targets benchmarks
install_gpu_baselines
export PYTHONPATH=$PWD/tests${PYTHONPATH:+:$PYTHONPATH} # For the `support` package.
for name in "${names[@]}"; do
  log_info "Timing $name"
  "benchmark_$name"
done
