kvkeep_add_library(kvkeep_base base
  PUBLIC absl::cord absl::span absl::status absl::statusor absl::str_format absl::strings
    absl::synchronization absl::time Threads::Threads)
target_include_directories(kvkeep_base PUBLIC ${PROJECT_SOURCE_DIR})

kvkeep_add_library(kvkeep_device device PUBLIC kvkeep_base)
if(KVKEEP_WITH_CUDA)
  # The static runtime loads the driver on first use, so binaries start on hosts without one.
  target_link_libraries(kvkeep_device PUBLIC CUDA::cudart_static)
  target_compile_definitions(kvkeep_device PUBLIC KVKEEP_WITH_CUDA)
  set(unused_kernel_source no_cuda.cc)
endif()

kvkeep_add_library(kvkeep_kernels_internal ops/internal EXCLUDE "${unused_kernel_source}"
  PUBLIC kvkeep_device)
kvkeep_add_library(kvkeep_kernels ops PUBLIC kvkeep_kernels_internal)
# Without fused multiply-add, the cpu and cuda devices round identically.
foreach(target kvkeep_kernels_internal kvkeep_kernels)
  target_compile_options(${target} PRIVATE
    $<$<COMPILE_LANGUAGE:CXX>:-ffp-contract=off> $<$<COMPILE_LANGUAGE:CUDA>:--fmad=false>)
endforeach()
# These options let the compiler vectorize the type conversions.
set_source_files_properties(ops/internal/append_cpu.cc PROPERTIES
  COMPILE_OPTIONS "-O3;-fno-trapping-math")

kvkeep_add_library(kvkeep_step step PUBLIC kvkeep_kernels)
