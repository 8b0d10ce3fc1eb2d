# Enables CUDA for the whole project, once the Toolkit has been found.
set(CMAKE_CUDA_COMPILER ${CUDAToolkit_NVCC_EXECUTABLE})

if(KVKEEP_PACKAGE AND NOT "$ENV{CUDAARCHS}" STREQUAL "")
  set(CMAKE_CUDA_ARCHITECTURES $ENV{CUDAARCHS})
elseif(KVKEEP_PACKAGE)
  set(CMAKE_CUDA_ARCHITECTURES 80-real 89-real 90-real 100)
elseif(NOT CMAKE_CUDA_ARCHITECTURES)
  set(CMAKE_CUDA_ARCHITECTURES 90)
endif()

function(kvkeep_validate_host_compiler accepted compiler)
  execute_process(COMMAND ${CMAKE_CUDA_COMPILER} -ccbin ${compiler} -E -x cu /dev/null
    RESULT_VARIABLE failed OUTPUT_QUIET ERROR_QUIET)
  if(failed)
    set(${accepted} FALSE PARENT_SCOPE)
  endif()
endfunction()

# nvcc accepts GCC 16 from Toolkit 13.4. Before that, the .cu files need an older one.
if(NOT DEFINED ENV{CUDAHOSTCXX})
  find_program(CMAKE_CUDA_HOST_COMPILER NAMES ${CMAKE_CXX_COMPILER} g++-15 g++-14 g++-13 g++-12
    VALIDATOR kvkeep_validate_host_compiler)
  if(NOT CMAKE_CUDA_HOST_COMPILER)
    message(FATAL_ERROR "nvcc ${CUDAToolkit_VERSION} accepts neither ${CMAKE_CXX_COMPILER} nor any "
      "of g++-12 to g++-15. Install one of those or CUDA Toolkit 13.4, or set CUDAHOSTCXX")
  endif()
endif()

enable_language(CUDA)
# The newest standard of nvcc 13.0. It applies to every header that a .cu file includes.
set(CMAKE_CUDA_STANDARD 20)
set(CMAKE_CUDA_STANDARD_REQUIRED ON)
add_compile_options($<$<COMPILE_LANGUAGE:CUDA>:-Xcompiler=-Wno-cpp>)  # Debian's abseil includes <ciso646>.
# Otherwise the linker would find the older compiler's libstdc++ first.
list(FILTER CMAKE_CUDA_IMPLICIT_LINK_DIRECTORIES EXCLUDE REGEX "/gcc/")
