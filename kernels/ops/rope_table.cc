#include "kernels/ops/rope_table.h"

#include <cmath>
#include <vector>

#include "kernels/base/status_macros.h"

namespace kvkeep {
namespace {

constexpr int64_t kBlockRows = 256;
constexpr int64_t kMaxPosition = int64_t{1} << 40;

// Returns the cosines and then the sines at `position`, each multiplied by `factor`.
std::vector<double> ComputeCosSinRow(const std::vector<double>& frequencies, int64_t position,
                                     double factor) {
  std::vector<double> row(2 * frequencies.size());
  for (size_t i = 0; i < frequencies.size(); ++i) {
    const double angle = static_cast<double>(position) * frequencies[i];
    row[i] = std::cos(angle) * factor;
    row[frequencies.size() + i] = std::sin(angle) * factor;
  }
  return row;
}

absl::StatusOr<std::vector<double>> ComputeFrequencies(const RopeTableArgs& args) {
  const bool has_extension_factors = !args.extension_factors.empty();
  if (has_extension_factors && args.extension_factors.size() != args.inv_freq.size()) {
    return InvalidArgument(
        "extension_factors has %d entries; expected %d, one for each entry of inv_freq",
        args.extension_factors.size(), args.inv_freq.size());
  }
  std::vector<double> frequencies;
  for (size_t i = 0; i < args.inv_freq.size(); ++i) {
    const double factor = has_extension_factors ? args.extension_factors[i] : 1;
    frequencies.push_back(args.inv_freq[i] / factor);
    if (!(factor > 0) || !std::isfinite(factor) || !std::isfinite(frequencies.back())) {
      return InvalidArgument(
          "pair %d has frequency %g and extension factor %g; both must be finite, the factor "
          "positive",
          i, args.inv_freq[i], factor);
    }
  }
  return frequencies;
}

}  // namespace

absl::Status FillRopeTable(const RopeTableArgs& args) {
  const Tensor& table = args.table;
  const auto pairs = static_cast<int64_t>(args.inv_freq.size());
  KVKEEP_RETURN_IF_ERROR(table.ComputeExtentBytes().status());
  if (table.rank != 2 || table.dtype != DType::kFloat32 || table.device.is_cuda() || pairs == 0 ||
      table.shape[1] != 2 * pairs || table.strides[1] != 1 ||
      (table.shape[0] > 1 && table.strides[0] < 2 * pairs)) {
    return InvalidArgument("table is %s; %d frequencies need dense rows of fp32[rows, %d] on cpu",
                           DescribeTensor(table), pairs, 2 * pairs);
  }
  if (!std::isfinite(args.attention_factor)) {
    return InvalidArgument("attention_factor is %g; it must be finite", args.attention_factor);
  }
  if (args.first_position < 0 || args.first_position > kMaxPosition) {
    return InvalidArgument("first_position is %d; it must be from 0 to %d", args.first_position,
                           kMaxPosition);
  }
  KVKEEP_ASSIGN_OR_RETURN(const std::vector<double> frequencies, ComputeFrequencies(args));

  // A position is a block start plus an offset, so the angle-sum identities give its cosine and
  // sine from two precomputed rows, which avoids nearly all calls to std::cos and std::sin.
  std::vector<std::vector<double>> offset_rows(kBlockRows);
  std::vector<double> block_row;
  for (int64_t row = 0; row < table.shape[0]; ++row) {
    const int64_t position = args.first_position + row;
    const int64_t offset = position % kBlockRows;
    if (row == 0 || offset == 0) {
      block_row = ComputeCosSinRow(frequencies, position - offset, args.attention_factor);
    }
    if (row < kBlockRows) offset_rows[offset] = ComputeCosSinRow(frequencies, offset, 1);
    const std::vector<double>& offset_row = offset_rows[offset];
    float* out = table.as<float>() + row * table.strides[0];
    for (int64_t cos = 0, sin = pairs; cos < pairs; ++cos, ++sin) {
      out[cos] =
          static_cast<float>(block_row[cos] * offset_row[cos] - block_row[sin] * offset_row[sin]);
      out[sin] =
          static_cast<float>(block_row[sin] * offset_row[cos] + block_row[cos] * offset_row[sin]);
    }
  }
  return absl::OkStatus();
}

}  // namespace kvkeep
