// The CPU implementation of page copies, page zeroing and row moves.
#include <cstring>

#include "kernels/ops/internal/page_params.h"

namespace kvkeep::ops {
namespace {

size_t GetRowBytes(const PageLayout& layout) {
  return size_t{layout.row_units.value()} * layout.unit_bytes;
}

}  // namespace

void RunPageJobsOnCpu(const PageJobParams& params) {
  const PageLayout& layout = params.layout;
  for (uint32_t index = 0; index < params.jobs.count; ++index) {
    PageJob job;
    if (const Fault fault = params.jobs.ReadJob(layout.bounds, index, job); fault != Fault::kNone) {
      ReportFault(params.error_flag, fault, index);
      continue;
    }
    for (uint32_t plane = 0; plane < layout.plane_count; ++plane) {
      char* start = layout.GetPlaneAddress(plane);
      for (uint32_t row = 0; row < layout.bounds.page_tokens.value(); ++row) {
        if (!params.jobs.ModifiesRow(job, row)) continue;
        char* destination = start + layout.GetRowOffset({job.destination_page, row});
        if (params.jobs.is_zeroing()) {
          std::memset(destination, 0, GetRowBytes(layout));
        } else {
          std::memmove(destination, start + layout.GetRowOffset({job.source_page, row}),
                       GetRowBytes(layout));
        }
      }
    }
  }
}

void MoveRowsOnCpu(const MoveParams& params) {
  for (uint32_t chain = 0; chain + 1 < params.starts.size; ++chain) {
    uint32_t begin = 0;
    uint32_t end = 0;
    if (const Fault fault = params.ReadChain(chain, begin, end); fault != Fault::kNone) {
      ReportFault(params.error_flag, fault, chain);
      continue;
    }
    for (uint32_t move = begin; move < end; ++move) {
      int64_t source_offset = 0;
      int64_t destination_offset = 0;
      if (const Fault fault = params.ReadMove(move, source_offset, destination_offset);
          fault != Fault::kNone) {
        ReportFault(params.error_flag, fault, move);
        continue;
      }
      for (uint32_t plane = 0; plane < params.layout.plane_count; ++plane) {
        char* start = params.layout.GetPlaneAddress(plane);
        std::memmove(start + destination_offset, start + source_offset, GetRowBytes(params.layout));
      }
    }
  }
}

}  // namespace kvkeep::ops
