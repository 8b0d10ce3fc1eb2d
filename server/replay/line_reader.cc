#include "server/replay/line_reader.h"

#include <cerrno>

#include "absl/strings/match.h"
#include "kernels/base/status_macros.h"

namespace kvkeep {
namespace {

constexpr size_t kBlockBytes = 1 << 16;
constexpr uint64_t kMaxDecoderBytes = 1 << 30;

}  // namespace

void LineReader::FileCloser::operator()(FILE* file) const {
  if (file != stdin) std::fclose(file);
}

void LineReader::DecoderDeleter::operator()(lzma_stream* decoder) const {
  lzma_end(decoder);
  delete decoder;
}

absl::StatusOr<LineReader> LineReader::Open(const std::string& path) {
  LineReader reader;
  reader.file_.reset(path == "-" ? stdin : std::fopen(path.c_str(), "rb"));
  if (!reader.file_) return absl::ErrnoToStatus(errno, "cannot open the file");
  if (absl::EndsWithIgnoreCase(path, ".xz")) {
    reader.decoder_.reset(new lzma_stream{});
    reader.compressed_block_ = std::make_unique<char[]>(kBlockBytes);
    if (lzma_stream_decoder(reader.decoder_.get(), kMaxDecoderBytes, LZMA_CONCATENATED) !=
        LZMA_OK) {
      return ResourceExhausted("cannot initialize an xz decoder with a memory limit of %d bytes",
                               kMaxDecoderBytes);
    }
  }
  return reader;
}

absl::StatusOr<std::optional<absl::string_view>> LineReader::ReadLine() {
  size_t end = buffer_.find('\n', line_offset_);
  while (end == std::string::npos) {
    buffer_.erase(0, std::exchange(line_offset_, 0));
    const size_t old_size = buffer_.size();
    if (old_size > kMaxLineBytes) {
      return InvalidArgument("the line is longer than %d bytes", kMaxLineBytes);
    }
    buffer_.resize(old_size + kBlockBytes);
    char* const output = &buffer_[old_size];
    KVKEEP_ASSIGN_OR_RETURN(
        const size_t added_bytes,
        decoder_ ? ReadDecompressedBytes(output, kBlockBytes) : ReadRawBytes(output, kBlockBytes));
    buffer_.resize(old_size + added_bytes);
    if (buffer_.empty()) return std::nullopt;
    if (added_bytes == 0) buffer_ += '\n';
    end = buffer_.find('\n', old_size);
  }
  const size_t begin = std::exchange(line_offset_, end + 1);
  return absl::string_view(buffer_).substr(begin, end - begin);
}

absl::StatusOr<size_t> LineReader::ReadRawBytes(char* output, size_t size) {
  const size_t count = std::fread(output, 1, size, file_.get());
  if (std::ferror(file_.get())) return absl::ErrnoToStatus(errno, "cannot read the file");
  return count;
}

absl::StatusOr<size_t> LineReader::ReadDecompressedBytes(char* output, size_t size) {
  lzma_stream& stream = *decoder_;
  stream.next_out = reinterpret_cast<uint8_t*>(output);
  stream.avail_out = size;
  while (stream.avail_out == size && !is_decoder_finished_) {
    if (stream.avail_in == 0) {
      KVKEEP_ASSIGN_OR_RETURN(stream.avail_in, ReadRawBytes(compressed_block_.get(), kBlockBytes));
      stream.next_in = reinterpret_cast<const uint8_t*>(compressed_block_.get());
    }
    const lzma_ret result = lzma_code(&stream, stream.avail_in == 0 ? LZMA_FINISH : LZMA_RUN);
    is_decoder_finished_ = result == LZMA_STREAM_END;
    if (result != LZMA_OK && !is_decoder_finished_) {
      return InvalidArgument(
          "the file is corrupt, truncated or not in xz format (liblzma error %d)", result);
    }
  }
  return size - stream.avail_out;
}

}  // namespace kvkeep
