# Sourced by ./run: implements `./run lint` and `./run format`.
# shellcheck shell=bash

released_commit=2a78180 # The public protos must stay compatible with this release.
lint_directory=build/lint

# list_sources EXTENSION_REGEX
list_sources() {
  find client kernels proto server tests -type f -regextype egrep -regex ".*\.($1)" | sort
}

# Prints the .cc files that have a compile command in this configuration.
list_translation_units() {
  list_sources cc | grep -xFf <(
    sed -nE "s|^ *\"file\": \"$PWD/(.*)\".*|\1|p" $lint_directory/compile_commands.json
  )
}

# Prints the newest commit that is a day older than HEAD or has the trailer "Linted: all".
find_lint_base() {
  local cutoff=$(($(git log -1 --format=%ct) - 86400))
  git rev-list -1 --since="@$cutoff" --grep='^Linted: all$' HEAD | grep . ||
    git rev-list -1 --before="@$cutoff" HEAD
}

# Prints the .cc files that changed since the base commit, and for each changed header its own
# source file or else one that includes it. Prints all if there is no base or .clang-tidy changed.
list_changed_sources() {
  local base changed file
  base=${KVKEEP_LINT_BASE:-$(find_lint_base)}
  if [[ -z $base ]] || ! git diff --quiet "$base" -- .clang-tidy; then
    list_sources cc
    return
  fi
  changed=$(git diff --name-only --diff-filter=d "$base" && git ls-files --others --exclude-standard)
  for file in $changed; do
    if [[ $file == *.cc ]]; then
      echo "$file"
    elif [[ $file == *.h && -e ${file%.h}.cc ]]; then
      echo "${file%.h}.cc"
    elif [[ $file == *.h ]]; then
      list_sources cc | xargs grep -lF "#include \"$file\"" | sed -n 1p || true
    fi
  done
}

check_proto_compatibility() {
  local released=$lint_directory/released
  if ! git cat-file -e $released_commit 2>/dev/null; then
    log_info "Skipping buf breaking: commit $released_commit is not in this checkout"
    return
  fi
  mkdir -p $released
  git archive $released_commit proto | tar -x -C $released
  buf breaking proto --against $released/proto
}

# run_clang_tidy changed|all. Each source file is a translation unit of its own here, because a unity
# build hides missing includes and main-file checks. Library headers are precompiled, which saves
# parsing them for each file.
run_clang_tidy() {
  local files header=$lint_directory/libraries.pch
  configure_build $lint_directory -DKVKEEP_UNITY=OFF
  run_silently ninja -C $lint_directory generate_protos
  files=$(list_translation_units)
  if [[ $1 == changed ]]; then
    local changed
    changed=$(list_changed_sources)
    files=$(comm -12 <(echo "$files") <(sort -u <<<"$changed"))
  fi
  log_info "Running clang-tidy on $(wc -w <<<"$files") files"
  [[ -n $files ]] || return 0
  clang++-22 "$(get_gcc_library_flag)" -std=c++23 -O2 -fPIC -pthread -w -x c++-header \
    -fpch-instantiate-templates -isystem $lint_directory/proto tests/support/lint_libraries.h -o $header
  xargs -P "$(nproc)" -n 1 clang-tidy-22 -p $lint_directory --quiet \
    --extra-arg={"$(get_gcc_library_flag)",-O2,-fPIC,-pthread,-include-pch,"$PWD/$header"} <<<"$files"
}

# lint_sources changed|all
lint_sources() {
  install_development_tools
  install_packages clang-22 clang-tidy-22
  install_requirements "$venv" tests/requirements-engines.txt # mypy reads PyTorch's types.
  log_info "Linting"
  list_sources 'h|cc|cu' | xargs clang-format-22 --dry-run --Werror
  (cd proto && buf lint && buf format --diff --exit-code)
  check_proto_compatibility
  ruff check
  ruff format --check
  mypy
  run_clang_tidy "$1"
}

format_sources() {
  install_build_tools
  install_development_tools
  list_sources 'h|cc|cu' | xargs clang-format-22 -i
  (cd proto && buf format -w)
  ruff check --fix-only && ruff format
  PYTHONPATH=tests python -m support.api_reference
}
