find_package(GTest REQUIRED)
include(GoogleTest)

set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests/bin)
add_custom_target(tests)
add_custom_target(benchmarks)

set(test_timeout_seconds 300)
if(KVKEEP_SANITIZE)  # The crash simulation is about ten times slower under AddressSanitizer.
  set(test_timeout_seconds 3000)
endif()

# kvkeep_add_test(name DIRECTORIES directories... [EXCLUDE regex] LIBRARIES libraries...)
# Adds a GoogleTest binary of the files in `directories` to the `tests` target.
function(kvkeep_add_test name)
  cmake_parse_arguments(PARSE_ARGV 1 ARG "" "EXCLUDE" "DIRECTORIES;LIBRARIES")
  add_executable(${name} EXCLUDE_FROM_ALL)
  foreach(directory IN LISTS ARG_DIRECTORIES)
    kvkeep_list_sources(sources ${directory} "${ARG_EXCLUDE}")
    target_sources(${name} PRIVATE ${sources})
  endforeach()
  target_link_libraries(${name} PRIVATE ${ARG_LIBRARIES} GTest::gmock GTest::gtest_main)
  target_compile_options(${name} PRIVATE $<$<COMPILE_LANGUAGE:CXX>:-O1>)
  target_compile_definitions(${name} PRIVATE
    KVKEEP_SOURCE_DIR="${PROJECT_SOURCE_DIR}" KVKEEP_SHARED_DIR="${PROJECT_SOURCE_DIR}/../shared")
  gtest_discover_tests(${name} DISCOVERY_MODE PRE_TEST
    PROPERTIES TIMEOUT ${test_timeout_seconds} ENVIRONMENT KVKEEP_DETECT_DEADLOCKS=1)
  add_dependencies(tests ${name})
endfunction()

# kvkeep_add_benchmark(name SOURCES sources... LIBRARIES libraries...)
# Adds a binary to the `benchmarks` target.
function(kvkeep_add_benchmark name)
  cmake_parse_arguments(PARSE_ARGV 1 ARG "" "" "SOURCES;LIBRARIES")
  add_executable(${name} EXCLUDE_FROM_ALL ${ARG_SOURCES})
  target_link_libraries(${name} PRIVATE ${ARG_LIBRARIES})
  add_dependencies(benchmarks ${name})
endfunction()

if(NOT KVKEEP_WITH_CUDA)
  set(cuda_only_tests overlap_test.cc)
endif()
kvkeep_add_test(kernels_test DIRECTORIES unit/kernels EXCLUDE "${cuda_only_tests}"
  LIBRARIES kvkeep_kernels)
add_subdirectory(bench/kernels)
if(KVKEEP_KERNELS_ONLY)
  return()
endif()

find_package(LibLZMA REQUIRED)
find_package(nlohmann_json REQUIRED)
find_package(OpenSSL REQUIRED)

add_library(kvkeep_memory_store STATIC EXCLUDE_FROM_ALL simulation/memory_store.cc)
target_link_libraries(kvkeep_memory_store PUBLIC kvkeep_keeper)

kvkeep_add_test(cache_test DIRECTORIES unit/cache LIBRARIES kvkeep_cache)
kvkeep_add_test(replay_test DIRECTORIES unit/replay LIBRARIES kvkeep_replay LibLZMA::LibLZMA)
kvkeep_add_test(events_test DIRECTORIES unit/events LIBRARIES kvkeep_events)
kvkeep_add_test(peers_test DIRECTORIES unit/peers LIBRARIES kvkeep_peers)
kvkeep_add_test(model_test DIRECTORIES unit/model
  LIBRARIES kvkeep_model nlohmann_json::nlohmann_json)
kvkeep_add_test(server_test DIRECTORIES unit/auth unit/base unit/config unit/registry unit/rpc
  LIBRARIES kvkeep_memory_store kvkeep_rpc)
kvkeep_add_test(simulation_test DIRECTORIES simulation EXCLUDE memory_store.cc
  LIBRARIES kvkeep_memory_store kvkeep_registry)
target_compile_definitions(simulation_test PRIVATE
  KVKEEP_SIM_DIR="${CMAKE_CURRENT_SOURCE_DIR}/simulation")
add_subdirectory(fuzz)

add_library(kvkeep_daemon_process STATIC EXCLUDE_FROM_ALL ../client/examples/demo/daemon_process.cc)
target_link_libraries(kvkeep_daemon_process PUBLIC kvkeep_client)
target_compile_definitions(kvkeep_daemon_process PRIVATE KVKEEP_BIN_DIR="${PROJECT_BINARY_DIR}/bin")
add_dependencies(kvkeep_daemon_process kvkeepd)

kvkeep_add_test(client_test DIRECTORIES integration/client unit/client
  LIBRARIES kvkeep_daemon_process)

kvkeep_list_sources(demo_sources ../client/examples/demo daemon_process.cc)
add_executable(demo EXCLUDE_FROM_ALL ${demo_sources})
target_link_libraries(demo PRIVATE kvkeep_daemon_process)
add_test(NAME demo COMMAND demo)

kvkeep_add_benchmark(cache_bench SOURCES bench/cache/cache_bench.cc LIBRARIES kvkeep_cache)
add_subdirectory(bench/steps)

# Gives clang-tidy a compile command for the consumer, which is a CMake project of its own.
add_library(cmake_consumer OBJECT EXCLUDE_FROM_ALL packaging/cmake_consumer/engine.cc)
target_link_libraries(cmake_consumer PRIVATE kvkeep_client)
