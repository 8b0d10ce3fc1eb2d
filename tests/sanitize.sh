#!/usr/bin/env bash
# Implements `./run sanitize`: runs the tests under a sanitizer, or the fuzzers, in a separate build
# directory under build/. The Python package comes from the regular build.
set -euo pipefail
cd "$(dirname "$(readlink -f "$0")")/.."

print_usage() {
  cat <<'TEXT'
usage: ./run sanitize MODE
  address         the C++ and end-to-end tests under AddressSanitizer and UBSan
  thread          the end-to-end tests under ThreadSanitizer
  fuzz [SECONDS]  each fuzz target for SECONDS (60); KVKEEP_FUZZ selects targets
TEXT
}

# build_with_sanitizer SANITIZER TARGET...
build_with_sanitizer() {
  build_directory=$PWD/build/$1
  cmake -S . -B "$build_directory" -G Ninja -DKVKEEP_SANITIZE="$1" -DKVKEEP_CUDA=OFF -DKVKEEP_PYTHON=OFF \
    -DCMAKE_C_COMPILER=clang-22 -DCMAKE_CXX_COMPILER=clang++-22 \
    -DCMAKE_CXX_COMPILER_LAUNCHER=ccache >/dev/null
  cmake --build "$build_directory" -j "${CMAKE_BUILD_PARALLEL_LEVEL:-$(nproc)}" --target "${@:2}"
}

# run_tests [ctest options]. A crashed server is replaced, which a test may not detect, so every
# process writes its reports to a file, and any such file is a failure.
run_tests() {
  local reports=$build_directory/reports failed=0
  rm -rf "$reports" && mkdir "$reports"
  export ASAN_OPTIONS=log_path=$reports/report:handle_abort=1:detect_stack_use_after_return=1
  export UBSAN_OPTIONS=log_path=$reports/report:print_stacktrace=1
  # gRPC, protobuf and abseil are not instrumented, so their internal accesses are ignored. The
  # server exits with _exit, without joining its threads.
  export TSAN_OPTIONS=log_path=$reports/report:ignore_noninstrumented_modules=1:report_thread_leaks=0
  # UCX patches the machine code of mmap, which crashes ThreadSanitizer's interceptor.
  export UCX_MEM_EVENTS=no UCX_MEM_MMAP_HOOK_MODE=none
  ctest --test-dir "$build_directory" -j "$(nproc)" --output-on-failure --no-tests=error "$@" || failed=1
  KVKEEP_BIN=$build_directory/bin build/venv/bin/pytest -q -n "$(nproc)" --dist loadfile \
    tests/integration/*/test_{random_operations,cli,cli_clients,config,errors,launch_modes}.py \
    tests/integration/peers/test_peer_transfers.py \
    tests/integration/*/test_{raw_grpc,resize,restart,client_failures,tier_disk,tiers}.py || failed=1
  find "$reports" -type f | grep . | xargs -r tail -v -n +1 && failed=1
  return $failed
}

run_fuzzers() {
  local fuzzer=$build_directory/tests/bin/fuzzer target artifact
  export UBSAN_OPTIONS=print_stacktrace=1
  for target in ${KVKEEP_FUZZ:-config launch requests recovery}; do
    echo "== $target"
    artifact=$build_directory/found-$target
    mkdir -p "$build_directory/corpus/$target"
    KVKEEP_FUZZ=$target "$fuzzer" -max_total_time="$1" -max_len=16384 -timeout=20 \
      -exact_artifact_path="$artifact" "$build_directory/corpus/$target" 2>&1 |
      grep -Ev '^#[0-9]+\s+(NEW|REDUCE|pulse)|NEW_FUNC' && continue
    echo "To see the input: KVKEEP_FUZZ=$target KVKEEP_FUZZ_SHOW=1 $fuzzer $artifact" >&2
    return 1
  done
}

case ${1:-} in
  address)
    build_with_sanitizer address kvkeepd kvkeep tests demo
    run_tests
    ;;
  thread)
    build_with_sanitizer thread kvkeepd kvkeep client_test demo
    run_tests -R '^(demo$|.*Client)'
    ;;
  fuzz)
    build_with_sanitizer address fuzzer
    run_fuzzers "${2:-60}"
    ;;
  *) print_usage >&2 && exit 2 ;;
esac
