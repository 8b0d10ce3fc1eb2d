# The directories of server/, lowest layer first.
find_package(CLI11 REQUIRED)
find_package(LibLZMA REQUIRED)
find_package(nlohmann_json REQUIRED)
find_package(OpenSSL REQUIRED)
find_package(PkgConfig REQUIRED)
find_package(Protobuf REQUIRED)
find_package(yaml-cpp REQUIRED)
find_library(AIO_LIBRARY aio REQUIRED)
find_path(UCX_INCLUDE_DIR ucp/api/ucp.h)
pkg_check_modules(prometheus REQUIRED IMPORTED_TARGET prometheus-cpp-core)
pkg_check_modules(xxhash REQUIRED IMPORTED_TARGET libxxhash)
pkg_check_modules(zmq REQUIRED IMPORTED_TARGET libzmq)

kvkeep_add_library(kvkeep_server_base base PUBLIC kvkeep_base)

# The cache's subdirectories are compiled as one translation unit, so that a step's calls inline.
kvkeep_add_source_set(kvkeep_cache_base cache/base kvkeep_base)
kvkeep_add_source_set(kvkeep_cache_index cache/index kvkeep_cache_base)
kvkeep_add_source_set(kvkeep_cache_eviction cache/eviction kvkeep_cache_base)
kvkeep_add_source_set(kvkeep_cache_pages cache/pages kvkeep_cache_eviction kvkeep_cache_index)
kvkeep_add_source_set(kvkeep_cache_sequence cache/sequence kvkeep_cache_pages)
kvkeep_add_source_set(kvkeep_cache_step cache/step kvkeep_cache_sequence)
kvkeep_add_library(kvkeep_cache cache
  PUBLIC kvkeep_base
  PRIVATE kvkeep_cache_step absl::flat_hash_map absl::function_ref absl::inlined_vector absl::int128
    absl::node_hash_map OpenSSL::Crypto)
target_compile_options(kvkeep_cache PRIVATE -fno-semantic-interposition $<$<CONFIG:Release>:-O3>)

kvkeep_add_library(kvkeep_keeper keeper PUBLIC kvkeep_proto kvkeep_server_base PRIVATE PkgConfig::xxhash)
target_compile_definitions(kvkeep_keeper PUBLIC KVKEEP_VERSION="${PROJECT_VERSION}")
kvkeep_add_library(kvkeep_model model
  PUBLIC kvkeep_cache kvkeep_kernels CLI11::CLI11 PRIVATE nlohmann_json::nlohmann_json OpenSSL::Crypto)
kvkeep_add_library(kvkeep_auth auth PUBLIC kvkeep_proto kvkeep_server_base PRIVATE OpenSSL::SSL)
kvkeep_add_library(kvkeep_config config PUBLIC kvkeep_auth kvkeep_keeper PRIVATE yaml-cpp)

kvkeep_add_library(kvkeep_memory memory PUBLIC kvkeep_cache kvkeep_keeper kvkeep_model kvkeep_step)
kvkeep_add_library(kvkeep_state state
  PUBLIC kvkeep_cache kvkeep_keeper kvkeep_model kvkeep_step PRIVATE PkgConfig::xxhash)

kvkeep_add_library(kvkeep_tiers tiers
  PUBLIC kvkeep_cache kvkeep_memory PRIVATE PkgConfig::xxhash ${AIO_LIBRARY})
kvkeep_add_library(kvkeep_events events
  PUBLIC kvkeep_cache kvkeep_keeper PkgConfig::zmq)
target_compile_definitions(kvkeep_events PUBLIC MSGPACK_NO_BOOST)
kvkeep_add_library(kvkeep_replay replay
  PUBLIC kvkeep_cache CLI11::CLI11
  PRIVATE kvkeep_tiers LibLZMA::LibLZMA nlohmann_json::nlohmann_json)

kvkeep_add_library(kvkeep_pool pool PUBLIC kvkeep_events kvkeep_memory kvkeep_state kvkeep_tiers)
kvkeep_add_library(kvkeep_compute compute PUBLIC kvkeep_pool)

kvkeep_add_library(kvkeep_peers peers
  PUBLIC kvkeep_compute kvkeep_config PRIVATE PkgConfig::xxhash ${CMAKE_DL_LIBS})
if(KVKEEP_UCX AND UCX_INCLUDE_DIR)
  target_compile_definitions(kvkeep_peers PRIVATE KVKEEP_WITH_UCX)
  target_include_directories(kvkeep_peers SYSTEM PRIVATE ${UCX_INCLUDE_DIR})
else()
  message(STATUS "Building without UCX: peers will have only the gRPC transport")
endif()

kvkeep_add_library(kvkeep_registry registry PUBLIC kvkeep_peers PRIVATE OpenSSL::Crypto)

kvkeep_add_library(kvkeep_rpc rpc PUBLIC kvkeep_registry PkgConfig::prometheus)
foreach(name health reflection)
  add_custom_command(OUTPUT ${name}.pb.cc ${name}.pb.h DEPENDS rpc/${name}.proto
    COMMAND protobuf::protoc -I${CMAKE_CURRENT_SOURCE_DIR}/rpc --cpp_out=. ${name}.proto)
  list(APPEND grpc_messages ${CMAKE_CURRENT_BINARY_DIR}/${name}.pb.cc)
endforeach()
set_source_files_properties(${grpc_messages} PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
add_custom_target(generate_grpc_protos DEPENDS ${grpc_messages})
add_dependencies(generate_protos generate_grpc_protos)
target_sources(kvkeep_rpc PRIVATE ${grpc_messages})
target_include_directories(kvkeep_rpc SYSTEM PRIVATE ${CMAKE_CURRENT_BINARY_DIR})

kvkeep_add_library(kvkeep_daemon daemon EXCLUDE main.cc
  PUBLIC kvkeep_rpc CLI11::CLI11 PRIVATE PkgConfig::xxhash)
add_executable(kvkeepd daemon/main.cc)
target_link_libraries(kvkeepd PRIVATE kvkeep_daemon)
install(TARGETS kvkeepd)
