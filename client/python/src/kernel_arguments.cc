#include "client/python/src/kernel_arguments.h"

#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <type_traits>

#include "absl/strings/str_cat.h"
#include "kernels/base/quote.h"
#include "kernels/base/status_macros.h"

namespace kvkeep {
namespace {

// A visitor that stores one Python value in an argument field of any type.
struct FieldSetter {
  void operator()(bool* field) const { *field = CastArgument<bool>(object, name, "True or False"); }
  void operator()(int32_t* field) const {
    *field = CastArgument<int32_t>(object, name, "a 32-bit integer");
  }
  void operator()(float* field) const { *field = CastArgument<float>(object, name, "a number"); }
  void operator()(std::optional<Scale>* field) const { (*this)(&field->emplace()); }

  void operator()(Tensor* field) const {
    if (accepts_lists && IsListOrTuple(object)) {
      auto& list =
          call.lists.emplace_front(CastArgument<std::vector<int64_t>>(object, name, "integers"));
      *field = Tensor::Dense(list.data(), DType::kInt64, {}, {std::ssize(list)});
    } else {
      *field = is_written ? call.tensors.BorrowOutput(object, name)
                          : call.tensors.BorrowInput(object, name);
    }
  }

  void operator()(Scale* field) const {
    if (PyFloat_Check(object.ptr()) || !nb::hasattr(object, "__dlpack__")) {
      *field = CastArgument<float>(object, name, "a number or a float32 array");
      return;
    }
    // A single float32 on the host, such as a NumPy scalar, is passed by value to either device.
    const Tensor tensor = call.tensors.BorrowInput(object, name);
    const bool is_host_scalar =
        !tensor.device.is_cuda() && tensor.dtype == DType::kFloat32 && tensor.element_count() == 1;
    *field = is_host_scalar ? Scale(*tensor.as<float>()) : Scale(tensor);
  }

  void operator()(Pairing* field) const {
    const auto text = CastArgument<std::string>(object, name, R"("half" or "interleaved")");
    if (text != "half" && text != "interleaved") {
      RaiseError(InvalidArgument(R"(pairing is %s; use "half" (NeoX) or "interleaved" (GPT-J))",
                                 Quote(text)));
    }
    *field = text == "half" ? Pairing::kHalf : Pairing::kInterleaved;
  }

  void operator()(absl::Span<const int32_t>* field) const {
    *field = call.mrope_axes =
        CastArgument<std::vector<int32_t>>(object, name, "a sequence of integers");
  }

  void operator()(absl::Span<const Tensor>* field) const {
    // The list is copied to a tuple, so that another thread cannot remove a cache during the
    // launch.
    const nb::tuple caches(object);
    call.cache_objects = caches;
    call.caches.reserve(caches.size());
    for (const nb::handle cache : caches)
      call.caches.push_back(call.tensors.BorrowOutput(cache, name));
    *field = call.caches;
  }

  nb::handle object;
  const char* name;
  KernelCall& call;
  bool is_written = false;
  bool accepts_lists = false;
};

// A keyword that selects where the kernel runs, and is not passed to the kernel.
struct LaunchKeyword {
  const char* name;
  nb::handle KernelCall::* field;
  const char* doc;
};

constexpr LaunchKeyword kLaunchKeywords[] = {
    {"stream", &KernelCall::stream,
     "a CUDA stream or its handle. Defaults to the framework's current stream."},
    {"daemon", &KernelCall::daemon, "a client whose daemon runs the kernel."},
};

// A kernel's Python signature: its first arguments are positional, and the rest are keywords.
template <typename Args>
class Signature {
 public:
  explicit Signature(std::initializer_list<absl::string_view> positional) {
    const auto intern_name = [](const char* name) {
      return nb::steal(PyUnicode_InternFromString(name));
    };
    nb::dict keyword_indices;
    positional_.resize(positional.size());
    for (const Argument<Args>& argument : GetArguments<Args>()) {
      const auto* found = std::find(positional.begin(), positional.end(), argument.name);
      if (found != positional.end()) {
        positional_[found - positional.begin()] = &argument;
      } else {
        keyword_indices[intern_name(argument.name)] = keywords_.size();
        keywords_.push_back(&argument);
      }
    }
    for (const LaunchKeyword& keyword : kLaunchKeywords) {
      keyword_indices[intern_name(keyword.name)] = keyword_indices.size();
    }
    keyword_indices_ = keyword_indices.release();
  }

  Args ConvertArguments(std::initializer_list<nb::handle> positional, const nb::kwargs& keywords,
                        CacheOwner owner, KernelCall& call) const {
    Args args;
    const auto* argument = positional_.data();
    for (const nb::handle object : positional) SetArgument(**argument++, object, call, args);

    for (const auto [name, object] : keywords) {
      PyObject* found = PyDict_GetItem(keyword_indices_.ptr(), name.ptr());
      if (found == nullptr) {
        PyErr_Format(PyExc_TypeError, "unknown keyword argument %R", name.ptr());
        nb::raise_python_error();
      }
      const size_t keyword_index = PyLong_AsSize_t(found);
      const bool is_kernel_argument = keyword_index < keywords_.size();
      if (owner == CacheOwner::kPool &&
          (!is_kernel_argument || keywords_[keyword_index]->set_by_pool) && !object.is_none()) {
        RaiseError(InvalidArgument("%s is set by the worker; only kvkeep.ops accepts it",
                                   nb::str(name).c_str()));
      }
      if (is_kernel_argument) {
        SetArgument(*keywords_[keyword_index], object, call, args);
      } else {
        call.*kLaunchKeywords[keyword_index - keywords_.size()].field = object;
      }
    }
    if (call.tensors.has_read_only_input()) CheckInPlaceArguments(args, owner, call.tensors);
    return args;
  }

  std::string DescribeKeywords(CacheOwner owner) const {
    std::string text = "Keywords:";
    const auto append_line = [&](const auto& keyword, bool set_by_pool) {
      if (owner == CacheOwner::kPool && set_by_pool) return;
      absl::StrAppend(&text, "\n  ", keyword.name, ": ", keyword.doc);
    };
    for (const Argument<Args>* keyword : keywords_) append_line(*keyword, keyword->set_by_pool);
    for (const LaunchKeyword& keyword : kLaunchKeywords) append_line(keyword, true);
    return text;
  }

 private:
  static void SetArgument(const Argument<Args>& argument, nb::handle object, KernelCall& call,
                          Args& args) {
    if (object.is_none()) return;
    const bool is_written = argument.access == ArgumentAccess::kWrite;
    const bool accepts_lists = std::is_same_v<Args, CopyBlocksArgs> && !is_written;
    std::visit(FieldSetter{object, argument.name, call, is_written, accepts_lists},
               argument.field(args));
  }

  static void CheckInPlaceArguments(Args args, CacheOwner owner, const TensorBorrower& tensors) {
    if constexpr (std::is_same_v<Args, RopeAppendArgs>) {
      // The worker will supply a cache, which determines whether k is rotated in place.
      if (owner == CacheOwner::kPool) args.key_cache.rank = 4;
    }
    for (const Argument<Args>& argument : GetArguments<Args>()) {
      if (argument.access != ArgumentAccess::kInPlace) continue;
      if (IsWritten(args, *std::get<Tensor*>(argument.field(args)))) {
        tensors.CheckInputWritable(argument.name);
      }
    }
  }

  std::vector<const Argument<Args>*> positional_;
  std::vector<const Argument<Args>*> keywords_;
  // A dict from each keyword to its index in `keywords_` followed by kLaunchKeywords. It is never
  // released.
  nb::handle keyword_indices_;
};

const Signature<RopeAppendArgs>& GetRopeAppendSignature() {
  static const Signature<RopeAppendArgs> signature({"q", "k", "v"});
  return signature;
}

const Signature<MlaRopeAppendArgs>& GetMlaRopeAppendSignature() {
  static const Signature<MlaRopeAppendArgs> signature({"q", "latent"});
  return signature;
}

const Signature<CopyBlocksArgs>& GetCopyBlocksSignature() {
  static const Signature<CopyBlocksArgs> signature({"pool", "caches", "sources", "destinations"});
  return signature;
}

}  // namespace

std::shared_ptr<RetainedArguments> RetainedArguments::Create() {
  return {new RetainedArguments, [](RetainedArguments* arguments) {
            if (!nb::is_alive()) return;
            const nb::gil_scoped_acquire gil;
            delete arguments;
          }};
}

std::shared_ptr<RetainedArguments> RetainedArguments::Create(
    KernelCall call, std::initializer_list<nb::handle> objects) {
  std::shared_ptr<RetainedArguments> arguments = Create();
  arguments->AddCall(std::move(call), objects);
  return arguments;
}

KernelCall& RetainedArguments::AddCall(KernelCall call, std::initializer_list<nb::handle> objects) {
  for (const nb::handle object : objects) objects_.append(object);
  return calls_.emplace_back(std::move(call));
}

RopeAppendArgs ToRopeAppendArgs(nb::handle q, nb::handle k, nb::handle v,
                                const nb::kwargs& keywords, CacheOwner owner, KernelCall& call) {
  return GetRopeAppendSignature().ConvertArguments({q, k, v}, keywords, owner, call);
}

MlaRopeAppendArgs ToMlaRopeAppendArgs(nb::handle q, nb::handle latent, const nb::kwargs& keywords,
                                      CacheOwner owner, KernelCall& call) {
  return GetMlaRopeAppendSignature().ConvertArguments({q, latent}, keywords, owner, call);
}

CopyBlocksArgs ToCopyBlocksArgs(nb::handle pages, nb::handle sources, nb::handle destinations,
                                const nb::kwargs& keywords, CacheOwner owner, KernelCall& call) {
  nb::handle pool = Py_None;
  nb::handle caches = Py_None;
  (IsListOrTuple(pages) ? caches : pool) = pages;
  return GetCopyBlocksSignature().ConvertArguments({pool, caches, sources, destinations}, keywords,
                                                   owner, call);
}

std::string DescribeRopeAppendKeywords(CacheOwner owner) {
  return GetRopeAppendSignature().DescribeKeywords(owner);
}

std::string DescribeMlaRopeAppendKeywords(CacheOwner owner) {
  return GetMlaRopeAppendSignature().DescribeKeywords(owner);
}

std::string DescribeCopyBlocksKeywords(CacheOwner owner) {
  return GetCopyBlocksSignature().DescribeKeywords(owner);
}

}  // namespace kvkeep
