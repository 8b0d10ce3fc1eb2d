find_package(Protobuf REQUIRED)

set(inputs ${PROJECT_BINARY_DIR}/tests/fuzz/inputs.pb.cc)
add_custom_command(OUTPUT ${inputs} ${PROJECT_BINARY_DIR}/tests/fuzz/inputs.pb.h DEPENDS inputs.proto
  COMMAND protobuf::protoc -I${PROJECT_SOURCE_DIR}/proto -I${PROJECT_SOURCE_DIR}
          --cpp_out=${PROJECT_BINARY_DIR} ${CMAKE_CURRENT_SOURCE_DIR}/inputs.proto)
set_source_files_properties(${inputs} PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
add_custom_target(generate_fuzz_protos DEPENDS ${inputs})
add_dependencies(generate_protos generate_fuzz_protos)

kvkeep_list_sources(harness_sources . "fuzzer.cc|[a-z_]+_test.cc")
add_library(kvkeep_fuzz STATIC EXCLUDE_FROM_ALL ${inputs} ${harness_sources})
target_include_directories(kvkeep_fuzz SYSTEM PUBLIC ${PROJECT_BINARY_DIR})
target_link_libraries(kvkeep_fuzz PUBLIC kvkeep_memory_store kvkeep_rpc)
# The harness is not instrumented, so that libFuzzer measures only the product's coverage.
target_compile_options(kvkeep_fuzz PRIVATE -O0
  "$<$<STREQUAL:${KVKEEP_SANITIZE},address>:-O1;-fno-sanitize=fuzzer-no-link>")

kvkeep_add_test(fuzz_test LIBRARIES kvkeep_fuzz)
target_sources(fuzz_test PRIVATE fuzz_test.cc regression_test.cc)

# Other configurations do not build this target; clang-tidy uses its compile command.
add_executable(fuzzer EXCLUDE_FROM_ALL fuzzer.cc)
target_link_libraries(fuzzer PRIVATE kvkeep_fuzz)
target_link_options(fuzzer PRIVATE -fsanitize=fuzzer)
