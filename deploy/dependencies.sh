# Sourced by ./run: installs the Debian packages and Python environments that its commands need.
# shellcheck shell=bash

run_apt_get() {
  local sudo=()
  ((EUID == 0)) || sudo=(sudo)
  run_silently "${sudo[@]}" env DEBIAN_FRONTEND=noninteractive apt-get "$@"
}

install_packages() {
  if ! command -v dpkg-query >/dev/null; then
    log_info "This system has no dpkg. Install the equivalents of these Debian packages: $*"
    return
  fi
  local package missing=()
  for package in "$@"; do
    [[ $(dpkg-query -W -f '${db:Status-Status}' "$package" 2>/dev/null) == installed ]] ||
      missing+=("$package")
  done
  ((${#missing[@]})) || return 0
  log_info "Installing ${missing[*]}"
  run_apt_get update
  run_apt_get install -y --no-install-recommends "${missing[@]}"
}

# install_requirements VENV FILE [PIP_OPTION...]: installs FILE into VENV once for each content hash.
install_requirements() {
  local target_venv=$1 file=$2 stamp
  shift 2
  # Every environment uses the interpreter of build/venv, for which the extension is built.
  [[ -x $venv/bin/pip ]] || "${KVKEEP_PYTHON:-python3}" -m venv "$venv"
  [[ -x $target_venv/bin/pip ]] || "$venv/bin/python" -m venv "$target_venv"
  stamp=$target_venv/installed-$(sha256sum <"$file" | cut -c1-16)
  [[ -e $stamp ]] && return
  log_info "Installing $file"
  run_silently "$target_venv/bin/pip" install --no-compile "$@" -r "$file" && touch "$stamp"
}

install_build_tools() {
  local packages
  command -v cmake >/dev/null || { log_info "cmake not found: install CMake 4.4 and GCC 16" && exit 1; }
  mapfile -t packages <deploy/packages.txt
  install_packages "${packages[@]}"
  install_requirements "$venv" client/python/requirements.txt
}

install_development_tools() {
  install_packages clang-format-22 git openssl
  install_requirements "$venv" tests/requirements.txt
}

# Installs the libraries that the kernels are compared with, if there is a GPU.
install_gpu_baselines() {
  [[ -n $(get_gpu_architecture) ]] || return 0
  install_requirements "$venv" tests/bench/kernels/requirements.txt
  install_requirements "$venv" tests/bench/kernels/requirements-peers.txt --no-deps ||
    log_info "FlashInfer and SGLang could not be installed"
}

# Extracts the Debian package, because installing it would start a service.
extract_prometheus() {
  command -v prometheus >/dev/null && command -v promtool >/dev/null && return
  command -v dpkg-deb >/dev/null || return 0
  log_info "Extracting Prometheus"
  local directory=$PWD/build/prometheus packages=(prometheus) file
  run_apt_get update
  apt-cache show promtool 2>/dev/null | grep -q ^Package && packages+=(promtool)
  mkdir -p "$directory"
  (cd "$directory" && run_silently apt-get download "${packages[@]}")
  for file in "$directory"/*.deb; do dpkg-deb --extract "$file" "$directory" && rm "$file"; done
  ln -sf "$directory"/usr/bin/{prometheus,promtool} "$venv/bin"
}

can_run_vllm() { python -c 'import sys; sys.exit(sys.version_info < (3, 11))'; }

# vLLM pins its PyTorch version, so it has a separate environment.
install_vllm() { install_requirements build/vllm-venv tests/requirements-vllm.txt --no-deps; }

install_test_tools() {
  install_development_tools
  install_requirements "$venv" tests/requirements-engines.txt
  install_gpu_baselines
  install_packages iproute2 procps strace systemd
  extract_prometheus
  if can_run_vllm; then install_vllm; fi
}
