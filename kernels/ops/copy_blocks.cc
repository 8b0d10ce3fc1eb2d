#include "kernels/ops/copy_blocks.h"

#include <algorithm>
#include <vector>

#include "kernels/ops/page_layout.h"

namespace kvkeep {
namespace {

using ops::PageJob;
using ops::PageJobs;

// Checks the types and sizes of the lists in `args`, and stores views of them in `jobs`.
absl::Status CheckCopyLists(const CopyBlocksArgs& args, int64_t page_count,
                            ops::TensorChecker& checker, PageJobs& jobs) {
  if (!args.sources.present() || !args.destinations.present()) {
    return InvalidArgument(
        "sources and destinations are required; sources is %s and destinations is %s",
        DescribeTensor(args.sources), DescribeTensor(args.destinations));
  }
  KVKEEP_RETURN_IF_ERROR(checker.CheckIndices("sources", args.sources, 1, jobs.sources));
  KVKEEP_RETURN_IF_ERROR(checker.CheckIndices("destinations", args.destinations, 1, jobs.list));
  KVKEEP_RETURN_IF_ERROR(checker.CheckIndices("ends", args.ends, 1, jobs.ends));
  KVKEEP_RETURN_IF_ERROR(checker.CheckIndices("rows", args.rows, 1, jobs.rows));
  const uint32_t sources = jobs.sources.size;
  if ((jobs.ends ? jobs.ends.size : jobs.list.size) != sources ||
      (jobs.rows && jobs.rows.size != sources) || (sources == 0 && jobs.list.size > 0)) {
    return InvalidArgument(
        "each of %d sources needs one entry in destinations or ends, and one in rows if given; "
        "destinations is %s, ends %s, rows %s",
        sources, DescribeTensor(args.destinations), DescribeTensor(args.ends),
        DescribeTensor(args.rows));
  }
  // A destination count above `page_count` implies a duplicate. A list of at most kMaxListedJobs
  // entries is exempt, so that the later check can report which page is duplicated.
  const int64_t max_destinations = ops::Max<int64_t>(page_count, ops::kMaxListedJobs);
  const int64_t limit = checker.device().is_cuda()
                            ? ops::Min(max_destinations, ops::kMaxCheckedPages)
                            : max_destinations;
  if (ops::Max(sources, jobs.list.size) > limit) {
    return InvalidArgument("there are %d sources and %d destinations; the limit is %d of each",
                           sources, jobs.list.size, limit);
  }
  jobs.source = ops::JobSource::kOneToMany;
  jobs.count = jobs.list.size;
  return absl::OkStatus();
}

absl::Status CheckNoCollision(const std::vector<PageJob>& copies, const ops::Indices& sources) {
  std::vector<int64_t> destinations(copies.size());
  std::ranges::transform(copies, destinations.begin(), &PageJob::destination_page);
  std::ranges::sort(destinations);
  if (const auto duplicate = std::ranges::adjacent_find(destinations);
      duplicate != destinations.end()) {
    return InvalidArgument("page %d is listed twice as a destination", *duplicate);
  }
  for (uint32_t i = 0; i < sources.size; ++i) {
    if (std::ranges::binary_search(destinations, sources[i])) {
      return InvalidArgument("page %d is both a source and a destination", sources[i]);
    }
  }
  return absl::OkStatus();
}

// Expands lists in host memory into one validated job for each destination.
absl::StatusOr<std::vector<PageJob>> ReadHostLists(const PageJobs& jobs,
                                                   const ops::CacheBounds& bounds) {
  int64_t begin = 0;
  std::vector<PageJob> copies(jobs.count);
  for (uint32_t i = 0; i < jobs.sources.size; ++i) {
    const int64_t end = jobs.ends ? jobs.ends[i] : i + 1;
    if (end < begin || end > jobs.count || (i + 1 == jobs.sources.size && end != jobs.count)) {
      return InvalidArgument(
          "ends[%d] is %d after %d; ends must be nondecreasing and finish at the destination "
          "count, %d",
          i, end, begin, jobs.count);
    }
    const int64_t rows = jobs.rows ? jobs.rows[i] : bounds.page_tokens.value();
    for (; begin < end; ++begin) {
      if (PageJobs::BuildJob(bounds, jobs.sources[i], jobs.list[begin], rows, copies[begin]) !=
          ops::Fault::kNone) {
        return OutOfRange(
            "cannot copy %d rows of page %d to page %d: there are %d pages of %d rows", rows,
            jobs.sources[i], jobs.list[begin], bounds.page_count, bounds.page_tokens.value());
      }
    }
  }
  KVKEEP_RETURN_IF_ERROR(CheckNoCollision(copies, jobs.sources));
  return copies;
}

// Runs the jobs on the pool, or on `caches` in batches of kMaxPageTensors tensors per launch.
absl::Status RunJobsOnAllTensors(const ops::TensorChecker& checker, absl::Span<const Tensor> caches,
                                 ops::PageJobParams& params, std::optional<Stream> stream) {
  do {
    if (!caches.empty()) ops::SelectCaches(caches, params.layout);
    KVKEEP_RETURN_IF_ERROR(
        checker.DispatchLaunch(params, ops::RunPageJobsOnCpu, ops::RunPageJobsOnCuda, stream));
    caches.remove_prefix(std::min<size_t>(caches.size(), ops::kMaxPageTensors));
  } while (!caches.empty());
  return absl::OkStatus();
}

// Validates `args`, and launches the copies unless `stream` is nullopt.
absl::Status RunCopyBlocks(const CopyBlocksArgs& args, std::optional<Stream> stream) {
  if (args.pool.present() == !args.caches.empty()) {
    return InvalidArgument(
        "exactly one of pool and caches is required; pool is %s and caches has %d tensors",
        DescribeTensor(args.pool), args.caches.size());
  }
  ops::TensorChecker checker;
  ops::PageJobParams params = {.overlap = true};
  KVKEEP_RETURN_IF_ERROR(args.pool.present()
                             ? ops::BuildPoolLayout(checker, args.pool, params.layout)
                             : ops::BuildCacheListLayout(checker, args.caches, params.layout));
  KVKEEP_RETURN_IF_ERROR(
      checker.CheckArray("error_flag", args.error_flag, DType::kInt32, 1, params.error_flag));
  const bool on_gpu = args.sources.device.is_cuda();
  ops::TensorChecker host_checker;
  KVKEEP_RETURN_IF_ERROR(CheckCopyLists(args, params.layout.bounds.page_count,
                                        on_gpu ? checker : host_checker, params.jobs));
  if (on_gpu) {
    return params.jobs.count == 0 ? absl::OkStatus()
                                  : RunJobsOnAllTensors(checker, args.caches, params, stream);
  }

  // The validated jobs are passed in the kernel parameters, so no upload is needed.
  KVKEEP_ASSIGN_OR_RETURN(const std::vector<PageJob> copies,
                          ReadHostLists(params.jobs, params.layout.bounds));
  params.jobs = {.source = ops::JobSource::kListed};  // Clears the views of the host lists.
  for (size_t first_job = 0; first_job < copies.size(); first_job += params.jobs.count) {
    params.jobs.count = std::min<size_t>(copies.size() - first_job, ops::kMaxListedJobs);
    std::copy_n(copies.data() + first_job, params.jobs.count, params.jobs.listed);
    KVKEEP_RETURN_IF_ERROR(RunJobsOnAllTensors(checker, args.caches, params, stream));
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status CopyBlocks(const CopyBlocksArgs& args, Stream stream) {
  return RunCopyBlocks(args, stream);
}

absl::Status Validate(const CopyBlocksArgs& args) { return RunCopyBlocks(args, std::nullopt); }

}  // namespace kvkeep
