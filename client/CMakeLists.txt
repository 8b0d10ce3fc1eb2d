find_package(nlohmann_json REQUIRED)

kvkeep_add_library(kvkeep_client cpp PUBLIC kvkeep_proto kvkeep_step nlohmann_json::nlohmann_json)

find_package(CLI11 REQUIRED)
kvkeep_list_sources(cli_sources cli "")
add_executable(kvkeep ${cli_sources})
set(cli_libraries kvkeep_client kvkeep_model kvkeep_replay)
target_link_libraries(kvkeep PRIVATE ${cli_libraries})
kvkeep_check_includes(kvkeep cli ${cli_libraries})
target_compile_definitions(kvkeep PRIVATE KVKEEP_VERSION="${PROJECT_VERSION}")
install(TARGETS kvkeep)

if(KVKEEP_PYTHON)
  add_subdirectory(python)
endif()
