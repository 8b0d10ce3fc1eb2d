#include "server/daemon/declared_pools.h"

#include <google/protobuf/util/message_differencer.h>
#include <xxhash.h>

#include <algorithm>
#include <filesystem>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "kernels/base/call_with_timeout.h"
#include "kernels/base/file_reader.h"
#include "kernels/base/quote.h"
#include "kernels/base/random_id.h"
#include "kernels/base/status_macros.h"
#include "server/pool/pool_factory.h"
#include "server/registry/pool_registry.h"
#include "server/state/proto_conversions.h"

namespace kvkeep {
namespace {

// The keeper stores a marker entry under kCreationMarkerTree while a pool is being created. A
// marker that exists at startup means that the previous server crashed during the creation.
constexpr char kCreationMarkerTree[] = "making";

absl::StatusOr<v1::PoolSpec> LoadDeclaredSpec(const DeclaredPool& declared) {
  v1::PoolSpec spec = declared.spec;
  if (spec.has_config()) {
    const std::string& path = declared.spec.config();
    KVKEEP_ASSIGN_OR_RETURN(*spec.mutable_config(),
                            CallWithTimeout("reading " + EscapeText(path), kFileReadTimeout,
                                            [path] { return ReadModelConfig(path); }));
  }
  return spec;
}

// Replaces the model config with its hash, so that the spec fits in a keeper entry.
v1::PoolSpec ReplaceConfigWithDigest(v1::PoolSpec spec) {
  if (spec.has_config()) {
    spec.set_config(absl::StrCat(XXH3_64bits(spec.config().data(), spec.config().size())));
  }
  return spec;
}

absl::Status CheckSpecUnchanged(const v1::PoolSpec& original, const v1::PoolSpec& declared) {
  std::vector<std::string> changed_keys;
  for (int i = 0; i < original.GetDescriptor()->field_count(); ++i) {
    const auto* const field = original.GetDescriptor()->field(i);
    if (!google::protobuf::util::MessageDifferencer().CompareWithFields(original, declared, {field},
                                                                        {field})) {
      changed_keys.push_back(field->name());
    }
  }
  if (changed_keys.empty()) return absl::OkStatus();
  return FailedPrecondition(
      "the pool was created with a different %s and is left unchanged; to recreate it, stop and "
      "start the daemon, or delete the pool and its disk tier and restart",
      absl::StrJoin(changed_keys, " and "));
}

bool IsSameDirectory(const std::string& first, const std::string& second) {
  const auto compare = [first, second]() -> absl::StatusOr<bool> {
    std::error_code ignored;
    return std::filesystem::equivalent(first, second, ignored);
  };
  return first == second || CallWithTimeout("stat", kFileReadTimeout, compare).value_or(false);
}

// Returns whether `spec` resolves to the descriptor of `pool`, even if it is written differently.
bool IsEquivalentSpec(const v1::PoolSpec& spec, const Pool& pool) {
  const v1::StoredPool& stored = pool.descriptor();
  const auto memory_usage = pool.pages().shards[0].device->GetMemoryUsage();
  const auto resolved =
      memory_usage.ok() ? ParsePoolSpec(spec, memory_usage->total_bytes) : memory_usage.status();
  auto expected = resolved.ok()
                      ? PoolFactory::BuildPoolDescriptor(stored.info().name(), *resolved, spec)
                      : resolved.status();
  if (!expected.ok() || expected->info().devices_size() != stored.info().devices_size())
    return false;
  if (spec.devices().empty())
    *expected->mutable_info()->mutable_devices() = stored.info().devices();
  expected->mutable_info()->set_id(stored.info().id());
  expected->set_created_unix_nanos(stored.created_unix_nanos());
  expected->set_initial_capacity_pages(stored.initial_capacity_pages());
  if (IsSameDirectory(expected->disk_dir(), stored.disk_dir()))
    expected->set_disk_dir(stored.disk_dir());
  return google::protobuf::util::MessageDifferencer::Equals(*expected, stored);
}

absl::Status EnsurePoolExists(const DeclaredPool& declared, PoolRegistry& pools,
                              StoreEntries& entries) {
  Store& store = *pools.dependencies().store;
  const std::string entry_name = "declared/" + declared.name;
  const std::string marker_name = absl::StrCat(kCreationMarkerTree, "/", declared.name);
  v1::CreatePoolRequest request;
  const bool has_stored_request = TakeEntry(entries, entry_name, request).ok();
  KVKEEP_ASSIGN_OR_RETURN(v1::PoolSpec spec, LoadDeclaredSpec(declared));

  if (const auto pool = pools.FindPool(declared.name); pool.ok()) {
    if (!has_stored_request || request.id() != (*pool)->info().id()) {
      return absl::FailedPreconditionError(
          "a pool of that name was created by a client and is left unchanged; to recreate it, "
          "delete it and restart");
    }
    // CheckSpecUnchanged runs first because it does not access the disk tier's file system, which
    // may be stalled.
    if (CheckSpecUnchanged(request.spec(), ReplaceConfigWithDigest(spec)).ok() ||
        IsEquivalentSpec(spec, **pool))
      return absl::OkStatus();
    // The size of an elastic pool is only its initial capacity.
    if ((*pool)->info().elastic()) {
      spec.clear_capacity();
      request.mutable_spec()->clear_capacity();
    }
    return CheckSpecUnchanged(request.spec(), ReplaceConfigWithDigest(spec));
  }
  if (entries.contains(marker_name))
    return absl::AbortedError(
        "a server crashed while creating the pool; restart the daemon to retry");
  request.set_name(declared.name);
  request.set_id(GenerateRandomId());
  *request.mutable_spec() = ReplaceConfigWithDigest(spec);
  KVKEEP_RETURN_IF_ERROR(store.PutEntry(entry_name, request.SerializeAsString(), {}));
  KVKEEP_RETURN_IF_ERROR(store.PutEntry(marker_name, "", {}));
  *request.mutable_spec() = std::move(spec);
  absl::Status status = pools.CreatePool(request).status();
  store.RemoveEntry(marker_name);
  return status;
}

// Validates `spec` with a placeholder for each percentage, because the daemon may run on a machine
// with different memory and disk sizes.
absl::Status CheckDeclaredSpec(const std::string& name, v1::PoolSpec spec) {
  constexpr int32_t kPlaceholderPageCount = 1024;
  constexpr int64_t kUnlimitedBytes = int64_t{1} << 60;
  if (spec.size().contains('%') || spec.max_size().contains('%')) {
    if (spec.has_size()) spec.set_pages(kPlaceholderPageCount);
    if (spec.max_capacity_case() != v1::PoolSpec::MAX_CAPACITY_NOT_SET)
      spec.set_max_pages(spec.pages());
  }
  KVKEEP_ASSIGN_OR_RETURN(const PoolSpec pool, ParsePoolSpec(spec, kUnlimitedBytes));
  const std::string placeholder_size =
      absl::StrCat(kPlaceholderPageCount * pool.shards * pool.geometry.page_bytes());
  if (spec.host_size().contains('%')) spec.set_host_size(placeholder_size);
  if (spec.disk_size().contains('%')) spec.set_disk_size(placeholder_size);
  return PoolFactory::BuildPoolDescriptor(name, pool, spec, kUnlimitedBytes).status();
}

absl::Status AddPoolContext(const std::string& name, const absl::Status& status) {
  const std::string context = "pool " + name;
  return absl::StartsWith(status.message(), context + ":") ? status
                                                           : AnnotateStatus(status, context);
}

}  // namespace

absl::Status CheckDeclaredPool(const DeclaredPool& declared) {
  const absl::StatusOr<v1::PoolSpec> spec = LoadDeclaredSpec(declared);
  return AddPoolContext(declared.name,
                        spec.ok() ? CheckDeclaredSpec(declared.name, *spec) : spec.status());
}

std::vector<absl::Status> EnsureDeclaredPools(const std::vector<DeclaredPool>& declared,
                                              PoolRegistry& pools, StoreEntries& entries) {
  std::vector<absl::Status> errors;
  for (const DeclaredPool& pool : declared) {
    const absl::Status status = EnsurePoolExists(pool, pools, entries);
    if (!status.ok()) errors.push_back(AddPoolContext(pool.name, status));
  }
  pools.dependencies().store->RemoveEntry(kCreationMarkerTree);
  return errors;
}

}  // namespace kvkeep
