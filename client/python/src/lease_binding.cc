// Binds `kvkeep.PageLease`, `kvkeep.PagePrefetch` and `Pool.lease`.
#include <nanobind/stl/optional.h>

#include <cmath>
#include <optional>
#include <utility>

#include "client/cpp/page_lease.h"
#include "client/python/src/bindings.h"
#include "client/python/src/gil.h"
#include "client/python/src/page_arguments.h"
#include "client/python/src/value_conversions.h"

namespace kvkeep {
namespace {

using client::PageLease;
using client::PagePrefetch;

absl::Duration ToLeaseTimeout(double seconds) {
  // absl::Seconds would convert NaN to an infinite duration.
  if (std::isnan(seconds)) RaiseError(InvalidArgument("timeout must be a number, not nan"));
  return absl::Seconds(seconds);
}

uint64_t ToLeaseFence(const PageLease& lease, nb::handle fence) {
  return fence.is_none() ? lease.fence() : ToFence(fence);
}

PageLease* CreateLease(const client::Pool& pool, nb::handle workers, int32_t spare_pages,
                       double timeout) {
  const client::PageLeaseOptions options = {ToWorkerIds(workers), spare_pages,
                                            ToLeaseTimeout(timeout)};
  return CallBlockingFunction([&] { return PageLease::Create(pool, options); }).release();
}

const char* GetLeaseStateName(const PageLease& self) {
  switch (self.state()) {
    using enum client::PageLeaseState;
    case kConnected:
      return "connected";
    case kUnresponsive:
      return "unresponsive";
    case kDisconnected:
      return "disconnected";
    case kTakeover:
      return "takeover";
    case kWorkerLost:
      return "worker_lost";
    case kClosed:
      return "closed";
  }
  std::unreachable();
}

int32_t EnsureSparePages(PageLease& self, int32_t count) {
  // Reacquiring the GIL can take a whole switch interval, so the common case keeps it.
  if (self.spare_page_count() >= count) return GetValueOrRaise(self.EnsureSparePages(count));
  return CallBlockingFunction([&] { return self.EnsureSparePages(count); });
}

nb::list TakeSparePages(PageLease& self, int32_t count) {
  return ToList<int32_t>(GetValueOrRaise(self.TakePages(count)));
}

nb::list AcquireLeasedPages(PageLease& self, nb::handle scope, nb::handle keys, bool resident_only,
                            nb::handle tokens, nb::handle media) {
  v1::Prompt key_list = ToKeyList(scope, keys, tokens, media);
  return ToList<int32_t>(
      CallBlockingFunction([&] { return self.AcquirePages(std::move(key_list), resident_only); }));
}

PagePrefetch PrefetchLeasedPages(PageLease& self, nb::handle scope, nb::handle keys,
                                 nb::handle tokens, nb::handle media) {
  v1::Prompt key_list = ToKeyList(scope, keys, tokens, media);
  return CallBlockingFunction([&] { return self.PrefetchPages(std::move(key_list)); });
}

void PublishLeasedPages(PageLease& self, nb::handle scope, nb::handle entries, nb::handle fence) {
  RaiseIfError(
      self.PublishPages(ToScope(scope), ToPublishedPages(entries), ToLeaseFence(self, fence)));
}

void ReleaseLeasedPages(PageLease& self, nb::handle pages, bool preempt, bool evict_first,
                        nb::handle fence) {
  google::protobuf::RepeatedField<int32_t> page_numbers;
  AppendIntegers(pages, "pages", page_numbers);
  RaiseIfError(self.ReleasePages(page_numbers, {ToLeaseFence(self, fence), preempt, evict_first}));
}

void FlushLease(PageLease& self, bool wait) {
  if (!wait) return self.Flush();
  CallBlockingFunction([&] { return self.FlushAndWait(); });
}

bool WaitForPrefetch(const PagePrefetch& self, std::optional<double> timeout) {
  const absl::Duration duration = timeout ? ToLeaseTimeout(*timeout) : absl::InfiniteDuration();
  return self.IsDone() || CallBlockingFunction([&] { return self.Wait(duration); });
}

}  // namespace

void BindPageLease(nb::module_& module) {
  using nb::arg;
  nb::class_<PagePrefetch>(module, "PagePrefetch")
      .def("is_done", &PagePrefetch::IsDone)
      .def("wait", WaitForPrefetch, MakeOptionalArg("timeout"));
  nb::class_<PageLease>(module, "PageLease")
      .def_prop_ro("state", GetLeaseStateName)
      .def_prop_ro("fence", &PageLease::fence)
      .def_prop_ro("spare_page_count", &PageLease::spare_page_count)
      .def_prop_ro("held_page_count", &PageLease::held_page_count)
      .def_prop_ro("available_page_count", &PageLease::available_page_count)
      .def("ensure_spare_pages", EnsureSparePages, arg("count"))
      .def("take_pages", TakeSparePages, arg("count"))
      .def("acquire_pages", AcquireLeasedPages, arg("scope"), arg("keys"),
           arg("resident_only") = true, nb::kw_only(), MakeOptionalArg("tokens"),
           MakeOptionalArg("media"))
      .def("prefetch_pages", PrefetchLeasedPages, arg("scope"), arg("keys"), nb::kw_only(),
           MakeOptionalArg("tokens"), MakeOptionalArg("media"))
      .def("advance_fence", &PageLease::AdvanceFence)
      .def("publish_pages", PublishLeasedPages, arg("scope"), arg("entries"),
           MakeOptionalArg("fence"))
      .def("release_pages", ReleaseLeasedPages, arg("pages"), nb::kw_only(), arg("preempt") = false,
           arg("evict_first") = false, MakeOptionalArg("fence"))
      .def(
          "set_minimum",
          [](PageLease& self, int32_t page_count) { RaiseIfError(self.SetMinimum(page_count)); },
          arg("page_count"))
      .def("flush", FlushLease, arg("wait") = false)
      .def("close", [](PageLease& self) { CallBlockingFunction([&] { return self.Close(); }); })
      .def("__enter__", [](nb::object self) { return self; })
      .def("__exit__", [](PageLease& self, const nb::args& exception_info) {
        ExitContext(exception_info, [&](bool /*ok*/) { return self.Close(); });
      });
  nb::borrow<nb::class_<client::Pool>>(nb::type<client::Pool>())
      .def("lease", CreateLease, arg("workers"), nb::kw_only(), arg("spare_pages") = 0,
           arg("timeout") = 2.0);
}

}  // namespace kvkeep
