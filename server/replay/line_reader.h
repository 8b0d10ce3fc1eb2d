// Reads a plain or xz-compressed file line by line.
#pragma once

#include <lzma.h>

#include <cstdint>
#include <cstdio>
#include <memory>
#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"

namespace kvkeep {

class LineReader {
 public:
  static constexpr size_t kMaxLineBytes = 16 << 20;

  // The path "-" is standard input. A path that ends in ".xz" is decompressed.
  static absl::StatusOr<LineReader> Open(const std::string& path);

  // Returns the next line without its "\n", or std::nullopt at the end of the file. The result is
  // valid until the next call.
  absl::StatusOr<std::optional<absl::string_view>> ReadLine();

 private:
  struct FileCloser {
    void operator()(FILE* file) const;
  };
  struct DecoderDeleter {
    void operator()(lzma_stream* decoder) const;
  };

  // ReadRawBytes and ReadDecompressedBytes return the number of bytes written to `output`, which is
  // 0 only at the end of the file.
  absl::StatusOr<size_t> ReadRawBytes(char* output, size_t size);
  absl::StatusOr<size_t> ReadDecompressedBytes(char* output, size_t size);

  std::unique_ptr<FILE, FileCloser> file_;
  std::unique_ptr<lzma_stream, DecoderDeleter> decoder_;
  std::unique_ptr<char[]> compressed_block_;
  bool is_decoder_finished_ = false;
  std::string buffer_;
  size_t line_offset_ = 0;  // The offset of the next line in `buffer_`.
};

}  // namespace kvkeep
