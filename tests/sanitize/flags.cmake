# The options that KVKEEP_SANITIZE adds to every target. tests/sanitize.sh sets it.
if(NOT CMAKE_CXX_COMPILER_ID STREQUAL "Clang" OR KVKEEP_CUDA OR KVKEEP_PYTHON)
  message(FATAL_ERROR "KVKEEP_SANITIZE needs clang, -DKVKEEP_CUDA=OFF and -DKVKEEP_PYTHON=OFF")
endif()
set(CMAKE_CXX_FLAGS_RELEASE "-O1 -gline-tables-only -gdwarf-4 -fno-omit-frame-pointer")

if(KVKEEP_SANITIZE STREQUAL "address")
  add_compile_options(-fsanitize=address,undefined,float-cast-overflow,fuzzer-no-link
    -fno-sanitize-recover=all -D_GLIBCXX_ASSERTIONS)
  add_link_options(-fsanitize=address,undefined)
elseif(KVKEEP_SANITIZE STREQUAL "thread")
  add_compile_options(-fsanitize=thread)
  add_link_options(-fsanitize=thread)

  # Redirects calls of absl::Mutex to tsan_mutex.cc. abseil's inline namespace varies by distribution.
  find_file(ABSL_OPTIONS absl/base/options.h REQUIRED)
  file(STRINGS ${ABSL_OPTIONS} namespace REGEX "^#define ABSL_OPTION_INLINE_NAMESPACE_NAME ")
  string(REGEX REPLACE ".* " "" namespace ${namespace})
  string(LENGTH ${namespace} length)
  set(symbol_prefix _ZN4absl${length}${namespace})
  file(STRINGS ${CMAKE_CURRENT_LIST_DIR}/tsan_mutex.cc wrapped REGEX "^WRAP")
  list(TRANSFORM wrapped REPLACE "^[^\"]*\"([^\"]*)\".*" "LINKER:--wrap=${symbol_prefix}\\1")
  add_library(kvkeep_tsan STATIC
    ${CMAKE_CURRENT_LIST_DIR}/tsan_grpc.cc ${CMAKE_CURRENT_LIST_DIR}/tsan_mutex.cc)
  # One object file, so that the linker includes both sources when only one is referenced.
  set_target_properties(kvkeep_tsan PROPERTIES UNITY_BUILD ON)
  target_compile_definitions(kvkeep_tsan PRIVATE KVKEEP_ABSL_SYMBOL_PREFIX="${symbol_prefix}")
  target_link_libraries(kvkeep_tsan PRIVATE absl::synchronization)
  add_link_options(${wrapped})
  link_libraries(kvkeep_tsan)
else()
  message(FATAL_ERROR "KVKEEP_SANITIZE is ${KVKEEP_SANITIZE}; it must be address or thread")
endif()
