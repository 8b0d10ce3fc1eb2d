// The GPU kernels for page copies, page zeroing and row moves.
#include "kernels/ops/internal/cuda_launch.h"
#include "kernels/ops/internal/page_params.h"

namespace kvkeep::ops {
namespace {

constexpr int kThreads = 128;
constexpr int kUnitsInFlight = 4;  // Loads that each thread issues before it stores.
constexpr int kTileUnits = kThreads * kUnitsInFlight;
// The approximate number of thread blocks that start concurrently on a large GPU. Later blocks
// start after the previous kernel has completed, so prefetching does not help them.
constexpr uint32_t kPrefetchingBlocks = 2048;

// Returns whether destination `index` also appears, as a source or another destination, in the list
// entries that this thread scans. Only the low 32 bits are compared, because a page id with higher
// bits set is out of range anyway.
__device__ bool HasCollision(const PageJobs& jobs, uint32_t index) {
  const int32_t page = jobs.list.FetchEntry(index).low;
  const uint32_t count = Max(jobs.list.size, jobs.sources.size);
  bool has_collision = false;
#pragma unroll 4
  for (uint32_t i = threadIdx.x; i < count; i += kThreads) {
    const int32_t destination = jobs.list.FetchEntry(i).low;
    const int32_t source = jobs.sources.FetchEntry(i).low;
    has_collision |= ((destination == page) & (i != index)) | (source == page);
  }
  return has_collision;
}

// Reads job `index`. Every thread of the block must call it, with its own HasCollision result. A
// one-to-many job needs a binary search, which one thread performs for the block. `kFinal` gives
// the speculative and the final call separate shared memory.
template <bool kFinal>
__device__ Fault ReadBlockJob(const PageJobParams& p, uint32_t index, bool has_collision,
                              PageJob& job) {
  if (p.jobs.source != JobSource::kOneToMany) return p.jobs.ReadJob(p.layout.bounds, index, job);
  __shared__ SharedValue<PageJob> shared_job;
  __shared__ Fault fault;
  if (threadIdx.x == blockIdx.x * kWarpSize % kThreads) {
    fault = p.jobs.ReadJob(p.layout.bounds, index, shared_job.value);
  }
  const bool any_collision = __syncthreads_or(has_collision);
  job = shared_job.value;
  return any_collision && fault == Fault::kNone ? Fault::kCollision : fault;
}

// Reports a fault if `ends` decreases. No single job can detect a decrease, so one thread block
// scans all of `ends`.
__device__ void CheckEnds(const Indices& ends, int32_t* error_flag) {
  for (uint32_t i = threadIdx.x; i < ends.size; i += kThreads) {
    if (ends[i] < (i == 0 ? 0 : ends[i - 1])) ReportFault(error_flag, Fault::kCounts, i);
  }
}

// Returns the address of `unit` in page 0, or null if `job` does not modify its row.
template <typename Unit>
__device__ char* GetUnitAddress(const PageJobParams& p, const PageJob& job, uint32_t unit) {
  const auto [plane_row, column] = p.layout.row_units.DivideByConstant(unit);
  const auto [plane, row] = p.layout.bounds.page_tokens.DivideByConstant(plane_row);
  if (!p.jobs.ModifiesRow(job, row)) return nullptr;
  return p.layout.GetPlaneAddress(plane) + p.layout.GetRowOffset({0, row}) + column * sizeof(Unit);
}

// The addresses and values of the units that one thread copies in one iteration.
template <typename Unit>
struct Tile {
  __device__ void ComputeAddresses(const PageJobParams& p, const PageJob& job, uint32_t first,
                                   uint32_t end) {
    KVKEEP_UNROLL
    for (int i = 0; i < kUnitsInFlight; ++i) {
      const uint32_t unit = first + i * kThreads;
      addresses[i] = unit < end ? GetUnitAddress<Unit>(p, job, unit) : nullptr;
    }
  }

  // Calls `access(address, value)` for each of the tile's units in `page`.
  template <typename Access>
  __device__ void ForEachUnit(const PageLayout& layout, uint32_t page, const Access& access) {
    const int64_t offset = layout.GetRowOffset({page, 0});
    KVKEEP_UNROLL
    for (int i = 0; i < kUnitsInFlight; ++i) {
      if (addresses[i] != nullptr) {
        access(reinterpret_cast<Unit*>(addresses[i] + offset), values[i]);
      }
    }
  }

  char* addresses[kUnitsInFlight];
  Unit values[kUnitsInFlight] = {};
};

// Each thread block processes `block_units` consecutive units of one job's page.
template <typename Unit>
__global__ void __launch_bounds__(kThreads, 10)
    PageJobKernel(const __grid_constant__ PageJobParams p) {
  const PageLayout& layout = p.layout;
  const auto [index, block] = p.job_blocks.DivideByConstant(blockIdx.x);
  const uint32_t page_units =
      layout.plane_count * layout.bounds.page_tokens.value() * layout.row_units.value();
  const uint32_t begin = block * p.block_units + threadIdx.x;
  const uint32_t end = Min(page_units, (block + 1) * p.block_units);
  const auto prefetch = [](Unit* address, Unit&) {
    PrefetchToL2(reinterpret_cast<char*>(address));
  };
  const auto load = [](Unit* address, Unit& value) { value = __ldcg(address); };
  const auto store = [](Unit* address, Unit& value) { __stcg(address, value); };

  // The previous kernel may still write the lists, so the job read before the wait is speculative.
  // After the wait, the speculative tile is loaded while the lists are read again.
  Tile<Unit> tile;
  PageJob speculative_job;
  bool is_loaded = false;
  if (p.overlap) {
    AllowNextKernelToStart();
    is_loaded = blockIdx.x < kPrefetchingBlocks &&
                ReadBlockJob</*kFinal=*/false>(p, index, /*has_collision=*/false,
                                               speculative_job) == Fault::kNone;
    if (is_loaded) {
      tile.ComputeAddresses(p, speculative_job, begin, end);
      tile.ForEachUnit(layout, speculative_job.source_page, prefetch);
    }
    WaitForPreviousKernel();
  }
  // Scanning for collisions first also loads the lists into L1 for ReadBlockJob.
  const bool has_collision = p.jobs.source == JobSource::kOneToMany && HasCollision(p.jobs, index);
  if (is_loaded) tile.ForEachUnit(layout, speculative_job.source_page, load);
  PageJob job;
  if (const Fault fault = ReadBlockJob</*kFinal=*/true>(p, index, has_collision, job);
      fault != Fault::kNone) {
    if (begin == 0) ReportFault(p.error_flag, fault, index);
    return;
  }

  is_loaded &=
      job.source_page == speculative_job.source_page && job.row_count == speculative_job.row_count;
  for (uint32_t first = begin; first < end; first += kTileUnits, is_loaded = false) {
    if (!is_loaded) {
      tile.ComputeAddresses(p, job, first, end);
      if (!p.jobs.is_zeroing()) tile.ForEachUnit(layout, job.source_page, load);
    }
    tile.ForEachUnit(layout, job.destination_page, store);
  }
  if (blockIdx.x == 0) CheckEnds(p.jobs.ends, p.error_flag);
}

// Each thread moves the same unit of every row in one chain, which preserves the order of its
// moves.
template <typename Unit>
__global__ void __launch_bounds__(kThreads) MoveRowsKernel(const __grid_constant__ MoveParams p) {
  const uint32_t chain_count = p.starts.size - 1;
  const uint32_t chain = blockIdx.x % chain_count;
  const uint32_t unit = blockIdx.x / chain_count * kThreads + threadIdx.x;
  const auto [plane, column] = p.layout.row_units.DivideByConstant(unit);
  if (plane >= p.layout.plane_count) return;
  char* start = p.layout.GetPlaneAddress(plane) + column * sizeof(Unit);
  uint32_t begin;
  uint32_t end;
  if (const Fault fault = p.ReadChain(chain, begin, end); fault != Fault::kNone) {
    if (unit == 0) ReportFault(p.error_flag, fault, chain);
    return;
  }
  for (uint32_t move = begin; move < end; ++move) {
    int64_t source_offset;
    int64_t destination_offset;
    if (const Fault fault = p.ReadMove(move, source_offset, destination_offset);
        fault == Fault::kNone) {
      *reinterpret_cast<Unit*>(start + destination_offset) =
          *reinterpret_cast<const Unit*>(start + source_offset);
    } else if (unit == 0) {
      ReportFault(p.error_flag, fault, move);
    }
  }
}

// Returns the units per thread block. Small blocks balance the load best, but each block must read
// its job, which may require scanning both lists.
int64_t ChooseBlockUnits(const PageJobs& jobs, int64_t page_units) {
  const int64_t total_units = jobs.count * page_units;
  if (total_units <= 256 * kTileUnits) return kTileUnits / 2;
  if (jobs.source == JobSource::kListed) {
    return kTileUnits / (total_units < 32768 * kTileUnits ? 2 : 1);
  }
  if (jobs.source != JobSource::kOneToMany) {
    return total_units <= 8192 * kTileUnits ? kTileUnits : 3 * kTileUnits;
  }
  return CeilDiv(Max(jobs.list.size, jobs.sources.size), 2 * kTileUnits) * kTileUnits;
}

absl::Status CheckBlockCount(int64_t entry_count, int64_t blocks_per_entry) {
  if (entry_count * blocks_per_entry <= kMaxCount) return absl::OkStatus();
  return InvalidArgument("%d entries of %d thread blocks each exceed the grid limit of %d blocks",
                         entry_count, blocks_per_entry, kMaxCount);
}

}  // namespace

absl::Status RunPageJobsOnCuda(const PageJobParams& params, int device, Stream stream) {
  const PageLayout& layout = params.layout;
  const int64_t page_units =
      int64_t{layout.plane_count} * layout.bounds.page_tokens.value() * layout.row_units.value();
  PageJobParams kernel_params = params;

  kernel_params.block_units = ChooseBlockUnits(params.jobs, page_units);
  const int64_t job_blocks = CeilDiv(page_units, kernel_params.block_units);
  kernel_params.job_blocks = Divisor(job_blocks);
  KVKEEP_RETURN_IF_ERROR(CheckBlockCount(params.jobs.count, job_blocks));
  const auto kernel = layout.unit_bytes == 16  ? PageJobKernel<uint4>
                      : layout.unit_bytes == 4 ? PageJobKernel<uint32_t>
                                               : PageJobKernel<uint8_t>;
  return LaunchCudaKernel(kernel, kernel_params,
                          {dim3(params.jobs.count * job_blocks), kThreads, params.overlap}, device,
                          stream);
}

absl::Status MoveRowsOnCuda(const MoveParams& params, int device, Stream stream) {
  const PageLayout& layout = params.layout;
  const int64_t chain_count = params.starts.size - 1;
  const int64_t chain_blocks =
      CeilDiv(int64_t{layout.plane_count} * layout.row_units.value(), kThreads);
  KVKEEP_RETURN_IF_ERROR(CheckBlockCount(chain_count, chain_blocks));
  const auto kernel = layout.unit_bytes == 16  ? MoveRowsKernel<uint4>
                      : layout.unit_bytes == 4 ? MoveRowsKernel<uint32_t>
                                               : MoveRowsKernel<uint8_t>;
  return LaunchCudaKernel(kernel, params,
                          {dim3(chain_count * chain_blocks), kThreads, /*overlap=*/false}, device,
                          stream);
}

}  // namespace kvkeep::ops
