add_library(kvkeep_bench_report STATIC EXCLUDE_FROM_ALL report.cc)
target_link_libraries(kvkeep_bench_report
  PUBLIC kvkeep_base absl::flags PRIVATE absl::flags_parse)

kvkeep_add_benchmark(step_cost SOURCES llama_inputs.cc step_cost.cc cuda_graph_timing.cc
  LIBRARIES kvkeep_bench_report kvkeep_daemon_process)
kvkeep_add_benchmark(scheduler_cost SOURCES engine.cc scheduler_cost.cc
  LIBRARIES kvkeep_bench_report kvkeep_daemon_process)
