kvkeep_add_benchmark(launch_cost SOURCES launch_cost.cc LIBRARIES kvkeep_kernels)

if(KVKEEP_WITH_CUDA)
  add_library(kvkeep_bench_baselines SHARED EXCLUDE_FROM_ALL baselines.cu)
  set_target_properties(kvkeep_bench_baselines PROPERTIES
    LIBRARY_OUTPUT_DIRECTORY ${CMAKE_RUNTIME_OUTPUT_DIRECTORY})
  add_dependencies(benchmarks kvkeep_bench_baselines)
endif()
