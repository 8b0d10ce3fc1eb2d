cmake_minimum_required(VERSION 4.4)
project(kvkeep VERSION 0.3.0 LANGUAGES C CXX)

# The sanitizer builds use clang; tests/sanitize/flags.cmake checks their compiler.
if(NOT KVKEEP_SANITIZE AND
    (NOT CMAKE_CXX_COMPILER_ID STREQUAL "GNU" OR CMAKE_CXX_COMPILER_VERSION VERSION_LESS 16))
  message(FATAL_ERROR "kvkeep needs GCC 16 or later, and ${CMAKE_CXX_COMPILER} is "
    "${CMAKE_CXX_COMPILER_ID} ${CMAKE_CXX_COMPILER_VERSION}. Set CXX, and remove "
    "${PROJECT_BINARY_DIR}/CMakeCache.txt")
endif()

if(SKBUILD)  # A wheel installs the programs in the environment's bin/, beside libexec/ and share/.
  set(CMAKE_INSTALL_BINDIR ${SKBUILD_SCRIPTS_DIR} CACHE PATH "" FORCE)
  set(CMAKE_INSTALL_DATADIR ${SKBUILD_DATA_DIR}/share CACHE PATH "" FORCE)
endif()
include(GNUInstallDirs)
set(CMAKE_INSTALL_DEFAULT_COMPONENT_NAME programs)

option(KVKEEP_CUDA "Build the cuda device if CUDA Toolkit 13 is found" ON)
option(KVKEEP_PACKAGE "Build CUDA code for every supported GPU, or those in CUDAARCHS" OFF)
option(KVKEEP_KERNELS_ONLY "Build kernels/ alone, which needs no gRPC" OFF)
option(KVKEEP_PYTHON "Build the Python package" ON)
option(KVKEEP_TESTS "Build the tests and benchmarks" ON)
option(KVKEEP_UNITY "Compile each directory as one translation unit" ON)
option(KVKEEP_UCX "Build the UCX transport for peers if UCX's headers are found" ON)
set(KVKEEP_SANITIZE "" CACHE STRING "With clang: address (with UBSan, and the fuzzers) or thread")

set(CMAKE_CXX_STANDARD 23)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)  # The project has no modules, and scanning defeats ccache.
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()
# NDEBUG stays undefined, to match the ABI of the distributions' abseil and gRPC libraries.
set(CMAKE_CXX_FLAGS_RELEASE "-O2")
# -Wno-cpp: Debian's abseil includes <ciso646>, for which libstdc++ warns in every file.
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-Wno-missing-field-initializers;-Wno-cpp>")
add_link_options(LINKER:--as-needed)

# With relative paths, all top-level build directories of all checkouts share one cache.
find_program(CCACHE ccache)
foreach(language CXX CUDA)
  if(CCACHE AND NOT DEFINED CMAKE_${language}_COMPILER_LAUNCHER)
    set(CMAKE_${language}_COMPILER_LAUNCHER env CCACHE_BASEDIR=${PROJECT_SOURCE_DIR} ${CCACHE})
  endif()
endforeach()

find_package(absl REQUIRED)
find_package(Threads REQUIRED)

if(KVKEEP_SANITIZE)
  include(tests/sanitize/flags.cmake)
endif()

if(KVKEEP_CUDA)
  find_package(CUDAToolkit 13 QUIET)
endif()
if(KVKEEP_CUDA AND CUDAToolkit_FOUND)
  include(kernels/cuda.cmake)
  set(KVKEEP_WITH_CUDA ON)
else()
  message(STATUS "Building without CUDA Toolkit 13: only the cpu device will be available")
  set(KVKEEP_WITH_CUDA OFF)
endif()

include(deploy/cmake/targets.cmake)
add_subdirectory(kernels)

# Outside kernels/, headers dominate the compile time, so each target is one translation unit.
# Relocatable unity sources let ccache share results between build directories.
set(CMAKE_UNITY_BUILD ${KVKEEP_UNITY})
set(CMAKE_UNITY_BUILD_BATCH_SIZE 0)
set(CMAKE_UNITY_BUILD_RELOCATABLE ON)
if(NOT KVKEEP_KERNELS_ONLY)
  add_subdirectory(proto)
  add_subdirectory(server)
  add_subdirectory(client)
  include(deploy/cmake/install.cmake)
endif()
if(KVKEEP_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
