#include "tests/unit/peers/in_memory_call.h"

#include <string>
#include <vector>

namespace kvkeep {

InMemoryCall::InMemoryCall() {
  for (const int end : {0, 1}) {
    threads_[end] = std::jthread([this, end] {
      streams_[end]->RunOperations(
          {.read = [&](grpc::ByteBuffer& message) { return ReadMessage(end, message); },
           .write = [&](const grpc::ByteBuffer& message) { return WriteMessage(end, message); },
           .cancel = [this] { CancelCall(); }});
    });
  }
}

InMemoryCall::~InMemoryCall() {
  for (const auto& stream : streams_) stream->CloseStream();
}

void InMemoryCall::CorruptServerMessage(int message_index) {
  const absl::MutexLock lock(&mutex_);
  corrupt_message_index_ = message_index;
}

absl::Status InMemoryCall::ReadMessage(int end, grpc::ByteBuffer& message) {
  const auto is_readable = [&] {
    mutex_.AssertReaderHeld();
    return is_cancelled_ || !queues_[end].empty();
  };
  const absl::MutexLock lock(&mutex_, absl::Condition(&is_readable));
  if (is_cancelled_) return absl::UnavailableError("the in-memory call was cancelled");
  const grpc::Slice slice(queues_[end].front());
  queues_[end].pop_front();
  message = grpc::ByteBuffer(&slice, 1);
  return absl::OkStatus();
}

absl::Status InMemoryCall::WriteMessage(int end, const grpc::ByteBuffer& message) {
  std::vector<grpc::Slice> slices;
  message.Dump(&slices);
  std::string bytes;
  for (const grpc::Slice& slice : slices) bytes.append(slice.begin(), slice.end());
  const absl::MutexLock lock(&mutex_);
  if (is_cancelled_) return absl::UnavailableError("the in-memory call was cancelled");
  if (end == 1 && server_message_count_++ == corrupt_message_index_) bytes.back() ^= '\xFF';
  queues_[1 - end].push_back(std::move(bytes));
  return absl::OkStatus();
}

void InMemoryCall::CancelCall() {
  const absl::MutexLock lock(&mutex_);
  is_cancelled_ = true;
}

}  // namespace kvkeep
