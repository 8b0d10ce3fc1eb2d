#include "server/events/batch_writer.h"

#include <algorithm>
#include <array>
#include <msgpack/pack.hpp>

#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/time/clock.h"

namespace kvkeep::events {
namespace {

constexpr size_t kTargetBatchBytes = 256 << 10;
constexpr size_t kMaxEventTokens = 16384;
constexpr size_t kMaxEventRemovals = 4096;
constexpr std::array kMediumNames = {"GPU", "CPU", "STORAGE"};

// Routers identify media by the engine's identifier, which may not determine the content. A text
// digest may therefore have two lines: that identifier, and the hash of the content.
std::string GetMediaIdentifier(const std::string& digest) {
  const auto is_text = [](char c) { return c == '\n' || absl::ascii_isprint(c); };
  if (!std::ranges::all_of(digest, is_text) || digest.starts_with('\n')) {
    return absl::BytesToHexString(digest);
  }
  return digest.substr(0, digest.find('\n'));
}

struct StringSink {
  void write(const char* data, size_t size) {  // NOLINT(readability-identifier-naming): msgpack API
    text.append(data, size);
  }
  std::string& text;
};

class EventPacker : private StringSink, public msgpack::packer<StringSink> {
 public:
  explicit EventPacker(std::string& text)
      : StringSink{text}, packer(static_cast<StringSink*>(this)) {}

  // Packs nil if `value` is empty.
  EventPacker& PackString(absl::string_view value) {
    value.empty() ? pack_nil() : pack_str(value.size()).pack_str_body(value.data(), value.size());
    return *this;
  }

  // Always packs 64 bits, because llm-d rejects a narrower integer.
  void PackHash(BlockHash hash) { hash == 0 ? pack_nil() : pack_fix_uint64(hash); }

  // Starts an event map with its type, medium and block hashes.
  void PackEventHeader(const char* type, int other_field_count,
                       const std::vector<BlockHash>& hashes, StorageTier tier) {
    pack_map(3 + other_field_count);
    PackString("type").PackString(type).PackString("medium").PackString(
        kMediumNames[static_cast<int>(tier)]);
    PackString("block_hashes").pack_array(hashes.size());
    for (const BlockHash hash : hashes) PackHash(hash);
  }

  void PackExtraKeys(const std::string& lora_name, const std::vector<MediaSpan>& media) {
    const size_t count = media.size() + (lora_name.empty() ? 0 : 1);
    count == 0 ? pack_nil() : pack_array(count);
    if (!lora_name.empty()) PackString(lora_name);
    for (const MediaSpan& span : media) {
      pack_array(2);
      PackString(GetMediaIdentifier(span.digest)).pack_int32(span.begin);
    }
  }
};

}  // namespace

void BatchWriter::WriteBlockStored(StorageTier tier, BlockHash hash,
                                   const BlockMetadata& metadata) {
  if (metadata_.empty() || tier != tier_ || metadata.parent != hashes_.back() ||
      metadata_.size() * metadata.tokens.size() >= kMaxEventTokens) {
    EndEvent();
  }
  tier_ = tier;
  hashes_.push_back(hash);
  metadata_.push_back(&metadata);
}

void BatchWriter::WriteBlockRemoved(StorageTier tier, BlockHash hash) {
  if (!metadata_.empty() || tier != tier_ || hashes_.size() >= kMaxEventRemovals) EndEvent();
  tier_ = tier;
  hashes_.push_back(hash);
}

void BatchWriter::WriteAllBlocksCleared() {
  EndEvent();
  EventPacker packer(events_);
  packer.pack_map(1);
  packer.PackString("type").PackString("AllBlocksCleared");
  ++event_count_;
}

void BatchWriter::FlushBatch() {
  EndEvent();
  EndBatch();
}

void BatchWriter::EndEvent() {
  if (hashes_.empty()) return;
  if (metadata_.empty()) {
    EventPacker(events_).PackEventHeader("BlockRemoved", 0, hashes_, tier_);
  } else {
    EncodeBlockStored();
  }
  ++event_count_;
  hashes_.clear();
  metadata_.clear();
  if (events_.size() >= kTargetBatchBytes) EndBatch();
}

void BatchWriter::EncodeBlockStored() {
  const bool has_extra_keys = !options_.lora_name.empty() ||
                              std::ranges::any_of(metadata_, [](const BlockMetadata* metadata) {
                                return !metadata->media.empty();
                              });
  const size_t page_tokens = metadata_[0]->tokens.size();
  EventPacker packer(events_);
  packer.PackEventHeader("BlockStored", has_extra_keys ? 6 : 5, hashes_, tier_);
  packer.PackString("parent_block_hash").PackHash(metadata_[0]->parent);
  packer.PackString("block_size").pack_uint32(page_tokens);
  packer.PackString("lora_id").pack_nil();
  packer.PackString("lora_name").PackString(options_.lora_name);
  packer.PackString("token_ids").pack_array(metadata_.size() * page_tokens);
  for (const BlockMetadata* metadata : metadata_) {
    for (const uint32_t token : metadata->tokens) packer.pack_uint32(token);
  }
  if (!has_extra_keys) return;
  packer.PackString("extra_keys").pack_array(metadata_.size());
  for (const BlockMetadata* metadata : metadata_) {
    packer.PackExtraKeys(options_.lora_name, metadata->media);
  }
}

void BatchWriter::EndBatch() {
  if (event_count_ == 0) return;
  send_batch_(EncodeBatch(event_count_, events_));
  events_.clear();
  event_count_ = 0;
}

std::string BatchWriter::EncodeBatch(uint32_t event_count, const std::string& events) const {
  std::string batch;
  EventPacker packer(batch);
  packer.pack_array(3).pack_double(absl::ToDoubleSeconds(absl::Now() - absl::UnixEpoch()));
  packer.pack_array(event_count);
  batch += events;
  options_.data_parallel_rank ? packer.pack_int32(*options_.data_parallel_rank) : packer.pack_nil();
  return batch;
}

}  // namespace kvkeep::events
