# Builds an importable package in <build>/python/kvkeep: the extension, and links to the sources.
find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
  OUTPUT_VARIABLE nanobind_cmake OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
# pip installs nanobind in a new directory for every build. ccache needs the stable path of a copy.
cmake_path(GET nanobind_cmake PARENT_PATH nanobind_package)
file(COPY ${nanobind_package} DESTINATION .)
set(nanobind_DIR ${CMAKE_CURRENT_BINARY_DIR}/nanobind/cmake)
find_package(nanobind CONFIG REQUIRED)

set(package_dir ${PROJECT_BINARY_DIR}/python/kvkeep)

kvkeep_list_sources(binding_sources src "")
nanobind_add_module(kvkeep_python NB_DOMAIN kvkeep NOMINSIZE PROTECT_STACK NB_SUPPRESS_WARNINGS
  ${binding_sources})
target_link_libraries(kvkeep_python PRIVATE kvkeep_client)
kvkeep_check_includes(kvkeep_python src kvkeep_client)
# PyTorch and grpcio load their own CUDA runtime, abseil and protobuf, so ours must not be exported.
target_link_options(kvkeep_python PRIVATE -Wl,--exclude-libs,ALL)
set_target_properties(kvkeep_python PROPERTIES
  OUTPUT_NAME _core LIBRARY_OUTPUT_DIRECTORY ${package_dir})

file(GLOB_RECURSE package_files CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR}/kvkeep
  kvkeep/*.py kvkeep/*.pyi kvkeep/py.typed)
foreach(file IN LISTS package_files)
  cmake_path(GET file PARENT_PATH directory)
  file(MAKE_DIRECTORY ${package_dir}/${directory})
  file(CREATE_LINK ${CMAKE_CURRENT_SOURCE_DIR}/kvkeep/${file} ${package_dir}/${file} SYMBOLIC)
endforeach()
