# Sourced by ./run: writes a wheel and a tarball to $output_directory, and prints their paths.
# shellcheck shell=bash

install_requirements "$venv" deploy/package-requirements.txt
stage=$(mktemp -d)
trap 'rm -rf "$stage"' EXIT
mkdir -p "$output_directory"
export CMAKE_BUILD_PARALLEL_LEVEL=${CMAKE_BUILD_PARALLEL_LEVEL:-$(nproc)}

# Prints the symbol versions, such as GLIBC_2.34, that the ELF files in the arguments require.
list_required_versions() { readelf --version-info "$@" | sed -nE 's/.* Name: (\S+) +Flags: .*/\1/p'; }

# Prints the oldest manylinux tag whose C and C++ runtimes can run the wheel $1. It reads auditwheel's
# policy file, because `auditwheel show` takes over a minute for the bundled libraries.
get_oldest_platform() {
  local directory=$stage/audit
  run_silently wheel unpack --dest "$directory" "$1"
  {
    list_required_versions "$directory"/*/{kvkeep/_core*,kvkeep/_libs/*,*.data/data/libexec/kvkeep/*}.so* |
      grep -E '^(GLIBC|GLIBCXX|CXXABI|GCC)_'
    # The programs load a bundled libstdc++, so only glibc constrains them.
    list_required_versions "$directory"/*/*.data/scripts/* | grep ^GLIBC_
  } | python -c '
import importlib.resources, json, platform, sys
required, machine = set(sys.stdin.read().split()), platform.machine()
path = importlib.resources.files("auditwheel") / "policy/manylinux-policy.json"
for policy in sorted(json.loads(path.read_text()), key=lambda policy: -policy["priority"]):
    versions = policy["symbol_versions"].get(machine, {})
    provided = {f"{name}_{number}" for name in versions for number in versions[name]}
    if required <= provided or policy["name"] == "linux":
        print(policy["name"], machine, sep="_")
        break'
}

log_info "Building the wheel"
run_silently pip wheel . --no-deps --wheel-dir "$stage"
platform=$(get_oldest_platform "$stage"/*.whl)
wheel=$(wheel tags --remove --platform-tag "$platform" "$stage"/*.whl)
mv "$stage/$wheel" "$output_directory"

log_info "Building the tarball"
name=$(cut -d- -f1,2 <<<"$wheel")-linux-$(uname -m)
run_silently cmake -S . -B build-tarball -G Ninja -DKVKEEP_PACKAGE=ON -DKVKEEP_PYTHON=OFF \
  -DKVKEEP_TESTS=OFF -DKVKEEP_CUDA="${KVKEEP_CUDA:-ON}"
run_silently cmake --build build-tarball
run_silently cmake --install build-tarball --component programs libraries development \
  --prefix "$stage/$name" --strip
tar -C "$stage" --owner=0 --group=0 --mode=u=rwX,go=rX --sort=name -czf "$output_directory/$name.tar.gz" "$name"

printf '%s\n' "$output_directory/$wheel" "$output_directory/$name.tar.gz"
