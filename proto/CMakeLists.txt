find_package(Protobuf REQUIRED)
find_package(PkgConfig REQUIRED)
# pkgconf 1.8 follows every path through abseil's dependency graph, which takes 3 s for each query.
# The libraries below this depth are only loaded by other shared libraries.
set(ENV{PKG_CONFIG_MAXIMUM_TRAVERSE_DEPTH} 5)
pkg_check_modules(grpc REQUIRED IMPORTED_TARGET GLOBAL grpc++)
unset(ENV{PKG_CONFIG_MAXIMUM_TRAVERSE_DEPTH})
find_program(GRPC_CPP_PLUGIN grpc_cpp_plugin REQUIRED)

set(message_files pool orders local stored)
set(service_files admin scheduler compute peer)
foreach(name IN LISTS message_files service_files)
  list(APPEND protos ${CMAKE_CURRENT_SOURCE_DIR}/kvkeep/v1/${name}.proto)
  list(APPEND messages ${CMAKE_CURRENT_BINARY_DIR}/kvkeep/v1/${name}.pb.cc)
endforeach()
foreach(name IN LISTS service_files)
  list(APPEND services ${CMAKE_CURRENT_BINARY_DIR}/kvkeep/v1/${name}.grpc.pb.cc)
endforeach()
# The headers must be declared as outputs, or files that include them are rebuilt one build late.
set(headers ${messages} ${services})
list(TRANSFORM headers REPLACE "\\.cc$" ".h")
add_custom_command(OUTPUT ${messages} ${services} ${headers} DEPENDS ${protos}
  COMMAND protobuf::protoc -I${CMAKE_CURRENT_SOURCE_DIR} --cpp_out=. --grpc_out=.
          --plugin=protoc-gen-grpc=${GRPC_CPP_PLUGIN} ${protos})

add_custom_target(generate_protos DEPENDS ${headers})

kvkeep_add_library(kvkeep_proto cpp
  PUBLIC kvkeep_device protobuf::libprotobuf PkgConfig::grpc absl::flat_hash_map absl::random_random)
target_sources(kvkeep_proto PRIVATE ${messages} ${services})
add_dependencies(kvkeep_proto generate_protos)
# protoc uses the same file-local names in every generated file.
set_source_files_properties(${messages} PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
target_include_directories(kvkeep_proto SYSTEM PUBLIC ${CMAKE_CURRENT_BINARY_DIR})
