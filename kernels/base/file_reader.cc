#include "kernels/base/file_reader.h"

#include <fcntl.h>
#include <unistd.h>

#include <array>
#include <filesystem>

#include "absl/strings/str_replace.h"
#include "absl/strings/strip.h"
#include "kernels/base/fd.h"
#include "kernels/base/quote.h"
#include "kernels/base/status_macros.h"

namespace kvkeep {
namespace {

absl::StatusOr<std::string> ReadBoundedFile(const std::string& path, int64_t max_bytes,
                                            const char* file_kind,
                                            const std::string& display_name) {
  const Fd file(open(path.c_str(), O_RDONLY | O_CLOEXEC));
  if (!file.valid()) return MakeErrnoError("cannot read " + display_name);
  std::string contents;
  std::array<char, 1 << 16> buffer;
  while (const ssize_t byte_count = read(file.get(), buffer.data(), buffer.size())) {
    if (byte_count < 0) return MakeErrnoError("cannot read " + display_name);
    contents.append(buffer.data(), byte_count);
    if (std::ssize(contents) > max_bytes) {
      return InvalidArgument("%s exceeds the limit of %d bytes for a %s", display_name, max_bytes,
                             file_kind);
    }
  }
  return contents;
}

}  // namespace

absl::StatusOr<std::string> ReadTextFile(const std::string& path, int64_t max_bytes,
                                         const char* file_kind, const char* display_name) {
  const std::string name = display_name != nullptr ? display_name : EscapePath(path);
  KVKEEP_ASSIGN_OR_RETURN(const std::string contents,
                          ReadBoundedFile(path, max_bytes, file_kind, name));
  if (contents.find('\0') != std::string::npos) {
    return InvalidArgument("%s is UTF-16 or binary; save it as UTF-8 text", name);
  }
  return absl::StrReplaceAll(absl::StripPrefix(contents, "\xEF\xBB\xBF"),
                             {{"\r\n", "\n"}, {"\r", "\n"}});
}

absl::StatusOr<std::string> ReadModelConfig(const std::string& path) {
  std::error_code ignored_error;
  std::filesystem::path config_path = path;
  if (std::filesystem::is_directory(config_path, ignored_error)) config_path /= "config.json";
  return ReadBoundedFile(config_path, kMaxConfigBytes, "config.json",
                         EscapePath(config_path.string()));
}

}  // namespace kvkeep
