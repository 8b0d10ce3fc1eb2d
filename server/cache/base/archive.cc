#include "server/cache/base/archive.h"

#include <algorithm>
#include <cstring>

#include "kernels/base/status_macros.h"
#include "server/cache/base/page_array.h"

namespace kvkeep {

absl::Status Archive::FinishLoading() {
  CheckCondition(input_.empty(), "%d trailing bytes follow its end", input_.size());
  return status_;
}

bool Archive::CheckStatus(const absl::Status& status) {
  if (is_loading() && ok() && !status.ok()) {
    status_ =
        AnnotateStatus(absl::DataLossError(status.message()), "the cache snapshot is invalid");
  }
  return ok();
}

void Archive::SerializeBytes(void* data, size_t size) {
  if (size == 0) return;
  if (!is_loading()) {
    output_->append(static_cast<const char*>(data), size);
  } else if (CheckCondition(size <= input_.size(), "truncated input: expected %d bytes, %d remain",
                            size, input_.size())) {
    std::memcpy(data, input_.data(), size);
    input_.remove_prefix(size);
  }
}

void Archive::SerializeBool(bool& value) {
  uint8_t byte = !is_loading() && value;
  SerializeRaw(byte);
  if (!is_loading()) return;
  value = CheckCondition(byte <= 1, "boolean field is %d; expected 0 or 1", byte) && byte == 1;
}

void Archive::SerializeInt(int32_t& value, int32_t min_value, int32_t max_value) {
  SerializeRaw(value);
  if (!CheckCondition(value >= min_value && value <= max_value,
                      "integer field is %d; expected %d to %d", value, min_value, max_value)) {
    value = min_value;
  }
}

void Archive::SerializeCounter(int64_t& value) {
  constexpr int64_t kMaxCounter = INT64_MAX / 2 - 1;
  SerializeRaw(value);
  if (!CheckCondition(value >= 0 && value <= kMaxCounter, "counter is %d; expected 0 to %d", value,
                      kMaxCounter)) {
    value = 0;
  }
}

void Archive::SerializeStatus(absl::Status& status) {
  auto code = static_cast<int32_t>(status.code());
  std::string message(status.message());
  SerializeInt(code, 0, static_cast<int32_t>(absl::StatusCode::kUnauthenticated));
  SerializeArray(message);
  if (is_loading()) status = absl::Status(static_cast<absl::StatusCode>(code), message);
}

size_t Archive::SerializeSize(size_t size, size_t min_element_bytes) {
  uint64_t value = size;
  SerializeRaw(value);
  const bool fits = CheckCondition(value <= input_.size() / min_element_bytes,
                                   "truncated input: a list has %d elements, but %d bytes remain",
                                   value, input_.size());
  return fits ? value : 0;
}

void Archive::SerializePage(PageId& page) {
  int32_t number = ToPageNumber(page);
  SerializeInt(number, 1, capacity_pages_);
  if (is_loading()) page = PageId{number};
}

void Archive::SerializePages(std::vector<PageId>& pages) {
  SerializeArray(pages);
  if (!is_loading()) return;
  for (const PageId page : pages) {
    const int32_t number = ToPageNumber(page);
    if (!CheckCondition(number >= 1 && number <= capacity_pages_, "page id is %d; expected 1 to %d",
                        number, capacity_pages_)) {
      return pages.clear();
    }
  }
}

bool Archive::SerializeSection(uint32_t version, absl::FunctionRef<void()> serialize_contents) {
  uint32_t stored_version = version;
  SerializeRaw(stored_version);
  const uint64_t section_bytes = SerializeSize(0, 1);
  if (!is_loading()) {
    const size_t start = output_->size();
    serialize_contents();
    const uint64_t written_bytes = output_->size() - start;
    std::memcpy(&(*output_)[start - sizeof(written_bytes)], &written_bytes, sizeof(written_bytes));
    return true;
  }
  const absl::string_view remainder = input_.substr(section_bytes);
  if (stored_version == version) {
    const size_t initial_bytes = input_.size();
    serialize_contents();
    CheckCondition(input_.size() == remainder.size(), "section has %d bytes; its header states %d",
                   initial_bytes - input_.size(), section_bytes);
  }
  input_ = remainder;
  return stored_version == version;
}

}  // namespace kvkeep
