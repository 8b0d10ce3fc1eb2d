#include "server/replay/trace.h"

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>

#include "absl/strings/ascii.h"
#include "absl/strings/strip.h"
#include "kernels/base/quote.h"
#include "kernels/base/status_macros.h"
#include "server/replay/line_reader.h"

namespace kvkeep {
namespace {

std::string FormatExcerpt(absl::string_view text) {
  constexpr size_t kMaxExcerptBytes = 40;
  return EscapeText(text.substr(0, kMaxExcerptBytes)) +
         (text.size() > kMaxExcerptBytes ? "..." : "");
}

std::string DescribeJsonValue(const nlohmann::json& value) {
  return value.is_number() ? value.dump() : absl::StrFormat("a JSON %s", value.type_name());
}

// Parses an integer, or an integral float such as 12.0, which data frame libraries write. A float
// represents integers exactly only below 2^53.
std::optional<uint64_t> ParseInteger(const nlohmann::json& value) {
  if (value.is_number_integer()) return value.get<uint64_t>();
  if (!value.is_number_float()) return std::nullopt;
  const auto number = value.get<double>();
  if (std::abs(number) >= 0x1p53 || number != std::floor(number)) return std::nullopt;
  return static_cast<int64_t>(number);
}

absl::StatusOr<nlohmann::json> ParseJsonObject(absl::string_view line) {
  size_t error_offset = 0;
  try {
    nlohmann::json json = nlohmann::json::parse(line);
    if (json.is_object()) return json;
  } catch (const nlohmann::json::parse_error& error) {
    error_offset = std::clamp<size_t>(error.byte, 1, line.size()) - 1;
  } catch (const nlohmann::json::out_of_range&) {
    return InvalidArgument("the line contains a number that overflows a double");
  }
  return InvalidArgument("expected one JSON object per line, in UTF-8; column %d has: %s",
                         error_offset + 1, FormatExcerpt(line.substr(error_offset)));
}

absl::Status ParseRequest(absl::string_view line, TraceRequest& request) {
  KVKEEP_ASSIGN_OR_RETURN(const nlohmann::json json, ParseJsonObject(line));
  const auto length = json.find("input_length");
  const auto ids = json.find("hash_ids");
  if (length == json.end() || ids == json.end()) {
    return InvalidArgument("the request has no \"%s\"",
                           ids == json.end() ? "hash_ids" : "input_length");
  }
  const std::optional<uint64_t> tokens = ParseInteger(*length);
  if (!tokens || *tokens > kMaxTraceRequestTokens) {
    return InvalidArgument("input_length is %s, not an integer from 0 to %d",
                           DescribeJsonValue(*length), kMaxTraceRequestTokens);
  }
  if (!ids->is_array()) {
    return InvalidArgument("hash_ids is %s, not an array", DescribeJsonValue(*ids));
  }
  const size_t blocks = (*tokens + kTraceBlockTokens - 1) / kTraceBlockTokens;
  if (ids->size() != blocks) {
    return InvalidArgument("%d tokens are %d blocks of %d, but there are %d hash_ids", *tokens,
                           blocks, kTraceBlockTokens, ids->size());
  }
  request.tokens = static_cast<int32_t>(*tokens);
  request.blocks.clear();
  for (const nlohmann::json& id : *ids) {
    const std::optional<uint64_t> block = ParseInteger(id);
    if (!block) {
      return InvalidArgument("one of hash_ids is %s, not a 64-bit integer", DescribeJsonValue(id));
    }
    request.blocks.push_back(*block);
  }
  return absl::OkStatus();
}

absl::Status VisitRequests(LineReader& lines, int64_t& line_number,
                           const std::function<absl::Status(const TraceRequest&)>& visit) {
  TraceRequest request;
  for (line_number = 1;; ++line_number) {
    KVKEEP_ASSIGN_OR_RETURN(const std::optional<absl::string_view> line, lines.ReadLine());
    if (!line) return absl::OkStatus();
    const absl::string_view text =
        absl::StripAsciiWhitespace(absl::StripPrefix(*line, "\xEF\xBB\xBF"));
    if (text.empty()) continue;
    KVKEEP_RETURN_IF_ERROR(ParseRequest(text, request));
    KVKEEP_RETURN_IF_ERROR(visit(request));
  }
}

}  // namespace

absl::Status ReadTrace(const std::string& path,
                       const std::function<absl::Status(const TraceRequest&)>& visit) {
  const std::string name = path == "-" ? "standard input" : EscapePath(path);
  absl::StatusOr<LineReader> lines = LineReader::Open(path);
  if (!lines.ok()) return AnnotateStatus(lines.status(), name);
  int64_t line_number = 0;
  const absl::Status status = VisitRequests(*lines, line_number, visit);
  return AnnotateStatus(status, absl::StrFormat("%s, line %d", name, line_number));
}

}  // namespace kvkeep
