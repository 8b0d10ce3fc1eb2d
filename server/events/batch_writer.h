// Encodes block events as vLLM's msgpack batches, merging consecutive events of the same kind.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "server/events/page_feed.h"

namespace kvkeep::events {

// The data from which a router computes its own key for a block.
struct BlockMetadata {
  BlockHash parent = 0;
  std::vector<uint32_t> tokens;
  std::vector<MediaSpan> media;  // Offsets are relative to the block's first token.
};

struct BatchOptions {
  std::string lora_name;
  std::optional<int32_t> data_parallel_rank;
};

class BatchWriter {
 public:
  // `send_batch` is called with each batch: in FlushBatch, and whenever about 256 KiB have
  // accumulated.
  BatchWriter(BatchOptions options, std::function<void(const std::string&)> send_batch)
      : options_(std::move(options)), send_batch_(std::move(send_batch)) {}

  // `metadata` must remain valid until FlushBatch.
  void WriteBlockStored(StorageTier tier, BlockHash hash, const BlockMetadata& metadata);
  void WriteBlockRemoved(StorageTier tier, BlockHash hash);
  void WriteAllBlocksCleared();
  void FlushBatch();
  // Returns a batch with no events, without sending it.
  std::string EncodeEmptyBatch() const { return EncodeBatch(0, ""); }

 private:
  void EndEvent();
  void EncodeBlockStored();
  void EndBatch();
  std::string EncodeBatch(uint32_t event_count, const std::string& events) const;

  const BatchOptions options_;
  const std::function<void(const std::string&)> send_batch_;

  // The event being accumulated. It is a removal if `metadata_` is empty.
  StorageTier tier_ = {};
  std::vector<BlockHash> hashes_;
  std::vector<const BlockMetadata*> metadata_;

  uint32_t event_count_ = 0;
  std::string events_;
};

}  // namespace kvkeep::events
