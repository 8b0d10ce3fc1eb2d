// Defines the page lease methods, which `kvkeep.Pool` and `kvkeep.Batch` share.
#pragma once

#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <type_traits>

#include "client/cpp/batch.h"
#include "client/python/src/bindings.h"
#include "client/python/src/gil.h"
#include "client/python/src/page_arguments.h"
#include "client/python/src/value_conversions.h"

namespace kvkeep {

// Calls `function`, which blocks for a Pool and only queues an order for a Batch.
template <typename Scheduler, typename Function>
auto SubmitOrder(Function function) {
  if constexpr (std::is_same_v<Scheduler, client::Pool>) {
    return CallBlockingFunction(function);
  } else {
    return function();
  }
}

template <typename Scheduler>
void DefinePageMethods(nb::class_<Scheduler>& python_class) {
  using nb::arg;
  const auto allocate_pages = [](Scheduler& self, nb::handle count) {
    const auto page_count = ToInteger<int32_t>(count, "count");
    return SubmitOrder<Scheduler>([&] { return self.AllocatePages(page_count); });
  };
  const auto publish_pages = [](Scheduler& self, nb::handle scope, nb::handle entries,
                                nb::handle fence) {
    const std::string scope_name = ToScope(scope);
    std::vector<v1::PublishedPage> pages = ToPublishedPages(entries);
    const uint64_t fence_value = ToFence(fence);
    SubmitOrder<Scheduler>(
        [&] { return self.PublishPages(scope_name, std::move(pages), fence_value); });
  };
  const auto acquire_pages = [](Scheduler& self, nb::handle scope, nb::handle keys,
                                bool resident_only, nb::handle peer, nb::handle tokens,
                                nb::handle media) {
    v1::Prompt key_list = ToKeyList(scope, keys, tokens, media);
    const client::LoadOptions load = {resident_only, ToPeer(peer)};
    return SubmitOrder<Scheduler>([&] { return self.AcquirePages(std::move(key_list), load); });
  };
  const auto release_pages = [](Scheduler& self, nb::handle pages, nb::handle fence, bool preempt,
                                bool evict_first) {
    google::protobuf::RepeatedField<int32_t> page_ids;
    AppendIntegers(pages, "pages", page_ids);
    const client::ReleaseOptions options = {ToFence(fence), preempt, evict_first};
    SubmitOrder<Scheduler>([&] { return self.ReleasePages(page_ids, options); });
  };
  const auto bind_workers = [](Scheduler& self, nb::handle workers) {
    const std::vector<uint64_t> worker_ids = ToWorkerIds(workers);
    SubmitOrder<Scheduler>([&] { return self.BindWorkers(worker_ids); });
  };
  const auto reserve_pages = [](Scheduler& self, nb::handle min_pages) {
    const auto page_count = ToInteger<int32_t>(min_pages, "min_pages");
    SubmitOrder<Scheduler>([&] { return self.ReservePages(page_count); });
  };
  python_class.def("allocate_pages", allocate_pages, arg("count"))
      .def("publish_pages", publish_pages, arg("scope"), arg("entries"), arg("fence") = 0)
      .def("acquire_pages", acquire_pages, arg("scope"), arg("keys"), arg("resident_only") = false,
           MakeOptionalArg("peer"), nb::kw_only(), MakeOptionalArg("tokens"),
           MakeOptionalArg("media"))
      .def("release_pages", release_pages, arg("pages"), arg("fence") = 0, arg("preempt") = false,
           arg("evict_first") = false)
      .def("bind_workers", bind_workers, arg("workers"))
      .def("reserve_pages", reserve_pages, arg("min_pages"));
}

}  // namespace kvkeep
