#include "server/keeper/checksum_store.h"

#include <xxhash.h>

#include <algorithm>
#include <string_view>

#include "absl/strings/escaping.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "kernels/base/quote.h"
#include "kernels/base/status_macros.h"
#include "kvkeep/v1/stored.pb.h"
#include "server/base/log.h"
#include "server/keeper/state_format.h"

namespace kvkeep {
namespace {

constexpr int kFirstFormatWithChecksums = 3;
constexpr std::string_view kChecksumFieldTag = "\xF9\x7F";  // Field 2047, fixed64.
constexpr size_t kChecksumFieldBytes = kChecksumFieldTag.size() + sizeof(uint64_t);
constexpr char kCompanionTree[] = "checksum";

uint64_t ComputeEntryChecksum(const std::string& name, std::string_view value, size_t fd_count) {
  return XXH3_64bits_withSeed(value.data(), value.size(),
                              XXH3_64bits_withSeed(name.data(), name.size(), fd_count));
}

std::string EncodeChecksumField(uint64_t checksum) {
  return std::string(kChecksumFieldTag)
      .append(reinterpret_cast<const char*>(&checksum), sizeof(checksum));
}

std::string GetCompanionName(uint64_t checksum) {
  return absl::StrCat(kCompanionTree, "/", absl::Hex(checksum));
}

// Removes a valid checksum from the end of `entry.value`. Otherwise returns false, and changes
// nothing.
bool StripChecksumField(const std::string& name, StoreEntry& entry) {
  if (entry.value.size() < kChecksumFieldBytes) return false;
  const std::string_view value(entry.value.data(), entry.value.size() - kChecksumFieldBytes);
  const uint64_t checksum = ComputeEntryChecksum(name, value, entry.fds.size());
  if (!entry.value.ends_with(EncodeChecksumField(checksum))) return false;
  entry.value.resize(value.size());
  return true;
}

}  // namespace

ChecksumStore::ChecksumStore(Store& store, StoreEntries& entries) : store_(store) {
  StoreEntries companions = ExtractTree(entries, kCompanionTree);
  std::map<std::string, uint64_t> unverified;
  for (auto& [name, entry] : entries) {
    if (!StripChecksumField(name, entry)) {
      unverified[name] = ComputeEntryChecksum(name, entry.value, entry.fds.size());
    }
  }
  v1::StoredFormat format;
  if (entries.contains(kFormatEntry)) format.ParseFromString(entries[kFormatEntry].value);
  checksums_enabled_ = entries.empty() || unverified.size() < entries.size() ||
                       format.version() >= kFirstFormatWithChecksums;
  if (checksums_enabled_) {
    for (const auto& [name, checksum] : unverified) {
      if (companions.erase(GetCompanionName(checksum)) == 0) corrupt_names_.push_back(name);
    }
  } else {
    pending_checksums_ = std::move(unverified);
  }
  for (const auto& [name, entry] : companions) unused_companion_names_.push_back(name);

  // If every entry fails its checksum, the state may have a later format, and must then be rejected
  // unmodified.
  if (std::ranges::contains(corrupt_names_, kFormatEntry) &&
      (corrupt_names_.size() < entries.size() || format.version() <= kStateFormat)) {
    LogWarning("the keeper's entry %s fails its checksum; assuming format %d", kFormatEntry,
               kStateFormat);
    entries[kFormatEntry].value = EncodeStateFormat(/*start_count=*/1);
  }
  std::erase(corrupt_names_, kFormatEntry);
}

void ChecksumStore::DropCorruptEntries(StoreEntries& entries) {
  for (const std::string& name : std::exchange(unused_companion_names_, {}))
    store_.RemoveEntry(name);
  for (const std::string& name : std::exchange(corrupt_names_, {})) {
    const std::string root = name.substr(0, name.find('/', name.find('/') + 1));
    const std::string escaped_name = EscapeText(name);
    if (name.starts_with("pool/")) {
      LogWarning("dropped %s: the keeper's entry %s fails its checksum", EscapeText(root),
                 escaped_name);
      entries.erase(root);  // Recovery needs the other entries to close the workers' rings.
    } else if (uint64_t id = 0; name.starts_with("client/") &&
                                absl::SimpleAtoi(name.substr(name.find('/') + 1), &id)) {
      // Without its entry, the client's pages would never be released. After the reset, a remote
      // client has no lease and expires immediately; a local client's entry has no other fields.
      LogWarning("the keeper's entry %s fails its checksum, and has been reset", escaped_name);
      v1::StoredClient client;
      client.set_id(id);
      entries[name].value = client.SerializeAsString();
      PutEntry(name, entries[name].value, GetRawFds(entries[name].fds)).IgnoreError();
    } else {
      LogWarning("dropped the keeper's entry %s, which fails its checksum", escaped_name);
      ExtractTree(entries, name);
      store_.RemoveEntry(name);
    }
  }
}

absl::Status ChecksumStore::EnableChecksums(const std::string& format_value) {
  const absl::MutexLock lock(&mutex_);
  for (const auto& [name, checksum] : pending_checksums_) {
    KVKEEP_RETURN_IF_ERROR(store_.PutEntry(GetCompanionName(checksum), "", {}));
  }
  KVKEEP_RETURN_IF_ERROR(PutWithChecksum(kFormatEntry, format_value, {}));
  pending_checksums_.clear();
  checksums_enabled_ = true;
  return absl::OkStatus();
}

absl::Status ChecksumStore::PutEntry(const std::string& name, const std::string& value,
                                     absl::Span<const int> fds) {
  if (!checksums_enabled_) {
    const absl::MutexLock lock(&mutex_);
    if (!checksums_enabled_) {
      KVKEEP_RETURN_IF_ERROR(store_.PutEntry(name, value, fds));
      pending_checksums_[name] = ComputeEntryChecksum(name, value, fds.size());
      return absl::OkStatus();
    }
  }
  return PutWithChecksum(name, value, fds);
}

absl::Status ChecksumStore::PutWithChecksum(const std::string& name, std::string value,
                                            absl::Span<const int> fds) {
  value += EncodeChecksumField(ComputeEntryChecksum(name, value, fds.size()));
  return store_.PutEntry(name, value, fds);
}

}  // namespace kvkeep
