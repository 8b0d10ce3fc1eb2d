#include "tests/unit/kernels/workspace.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <numeric>

#include "absl/strings/str_join.h"
#include "kernels/ops/error_flag.h"

namespace kvkeep {
namespace {

struct FloatFormat {
  int exponent_bits;
  int mantissa_bits;
  double max_value;

  int min_exponent() const { return 2 - (1 << (exponent_bits - 1)); }
  int GetExponent(double magnitude) const {
    return std::max(min_exponent(), std::ilogb(magnitude));
  }
};

bool IsInteger(DType dtype) {
  return dtype == DType::kInt32 || dtype == DType::kInt64 || dtype == DType::kUInt8;
}

FloatFormat GetFloatFormat(DType dtype) {
  if (dtype == DType::kFloat16) return {5, 10, 65504};
  if (dtype == DType::kBFloat16) return {8, 7, 0x1.fep127};
  if (dtype == DType::kFloat32) return {8, 23, 0x1.fffffep127};
  return {4, 3, 448};
}

// Returns the encoding of `value`. REQUIRES: `value` is finite and exactly representable in
// `dtype`.
uint64_t EncodeValue(DType dtype, double value) {
  if (IsInteger(dtype)) return static_cast<int64_t>(value);
  const FloatFormat format = GetFloatFormat(dtype);
  const int exponent = format.GetExponent(std::abs(value));
  const auto significand =
      static_cast<uint64_t>(std::ldexp(std::abs(value), format.mantissa_bits - exponent));
  return (static_cast<uint64_t>(exponent - format.min_exponent()) << format.mantissa_bits) +
         significand +
         (uint64_t{std::signbit(value)} << (format.exponent_bits + format.mantissa_bits));
}

}  // namespace

double RoundToType(DType dtype, double value) {
  if (IsInteger(dtype) || std::isnan(value)) return value;
  const FloatFormat format = GetFloatFormat(dtype);
  const int step = format.GetExponent(std::abs(value)) - format.mantissa_bits;
  const double rounded = std::ldexp(std::nearbyint(std::ldexp(value, -step)), step);
  if (std::abs(rounded) <= format.max_value) return rounded;
  return std::copysign(dtype == DType::kFloat8E4M3 ? format.max_value : INFINITY, value);
}

double DecodeValue(DType dtype, uint64_t bits) {
  if (dtype == DType::kInt32) return static_cast<int32_t>(bits);
  if (IsInteger(dtype)) return static_cast<double>(static_cast<int64_t>(bits));
  const FloatFormat format = GetFloatFormat(dtype);
  const int implicit_bit = 1 << format.mantissa_bits;
  const auto mantissa = static_cast<int>(bits % implicit_bit);
  const auto exponent = static_cast<int>(bits / implicit_bit % (1 << format.exponent_bits));
  double magnitude =
      std::ldexp(exponent == 0 ? mantissa : implicit_bit + mantissa,
                 format.min_exponent() + std::max(exponent - 1, 0) - format.mantissa_bits);
  if (magnitude > format.max_value) magnitude = mantissa == 0 ? INFINITY : NAN;
  return (bits >> (format.exponent_bits + format.mantissa_bits) & 1) != 0 ? -magnitude : magnitude;
}

int64_t Workspace::DrawInt(int64_t low, int64_t high) {
  return low + static_cast<int64_t>(random_() % (high - low + 1));
}

Dims Workspace::MakePermutation(int64_t count) {
  Dims values(count);
  std::ranges::iota(values, 0);
  std::shuffle(values.begin(), values.end(), random_);
  return values;
}

Tensor Workspace::MakeDenseTensor(DType dtype, const Dims& shape) {
  const Tensor dense = Tensor::Dense(nullptr, dtype, {}, shape);
  return MakeStridedTensor(dtype, shape,
                           Dims(dense.strides.begin(), dense.strides.begin() + dense.rank));
}

Tensor Workspace::MakeStridedTensor(DType dtype, const Dims& shape, const Dims& strides,
                                    int64_t offset) {
  Tensor tensor = Tensor::Dense(nullptr, dtype, device_.id(), shape);
  std::ranges::copy(strides, tensor.strides.begin());
  // The allocation has no padding, so that a memory checker detects any overrun.
  const int64_t offset_bytes = offset * GetElementBytes(dtype);
  const int64_t bytes = std::max<int64_t>(offset_bytes + tensor.ComputeExtentBytes().value(), 1);
  buffers_.push_back({device_.AllocateMemory(bytes).value(), std::vector<uint8_t>(bytes, 0xff)});
  tensor.data = buffers_.back().memory.as<char>() + offset_bytes;
  return tensor;
}

Tensor Workspace::MakeScatteredTensor(DType dtype, const Dims& shape, int64_t alignment) {
  Dims strides(shape.size(), 1);
  int64_t inner_extent = shape.back();
  for (const int64_t dim : MakePermutation(std::ssize(shape) - 1)) {
    strides[dim] = inner_extent + (SampleBernoulli(3) ? alignment * DrawInt(1, 3) : 0);
    inner_extent = strides[dim] * shape[dim];
  }
  return MakeStridedTensor(dtype, shape, strides, alignment * DrawInt(0, 1));
}

Tensor Workspace::MakeInt32(const Dims& values) {
  const Tensor tensor = MakeDenseTensor(DType::kInt32, {std::ssize(values)});
  for (int64_t i = 0; i < tensor.shape[0]; ++i) SetBits(tensor, {i}, values[i]);
  return tensor;
}

Tensor Workspace::MakeIndices(const Dims& values, int64_t rows) {
  const int64_t width = std::ssize(values) / std::max<int64_t>(rows, 1);
  const int64_t step = uses_contiguous_indices_ ? 1 : DrawInt(1, 2);
  const DType dtype =
      uses_contiguous_indices_ ? DType::kInt32 : PickRandomElement({DType::kInt32, DType::kInt64});
  const Tensor tensor =
      MakeStridedTensor(dtype, {std::max<int64_t>(rows, 1), width}, {width * step + 1, step});
  for (int64_t i = 0; i < std::ssize(values); ++i) {
    SetBits(tensor, {i / width, i % width}, values[i]);
  }
  return rows == 0 ? tensor.Select(0, 0) : tensor;
}

Tensor Workspace::FillWithRandomValues(const Tensor& tensor) {
  const BufferLocation start = LocateElement(tensor, {});
  const int64_t size = GetElementBytes(tensor.dtype);
  const int64_t count = tensor.element_count();
  for (int64_t i = 0; i < count; ++i) {
    int64_t offset = 0;
    for (int64_t dim = 0, rest = i; dim < tensor.rank; rest /= tensor.shape[dim++]) {
      offset += rest % tensor.shape[dim] * tensor.strides[dim];
    }
    const double value = std::ldexp(static_cast<int32_t>(random_()), -29);
    const uint64_t bits = IsInteger(tensor.dtype)
                              ? random_()
                              : EncodeValue(tensor.dtype, RoundToType(tensor.dtype, value));
    std::memcpy(&start.buffer.before[start.offset + offset * size], &bits, size);
  }
  return tensor;
}

Workspace::BufferLocation Workspace::LocateElement(const Tensor& tensor, ElementIndex index) {
  int64_t elements = 0;
  for (size_t dim = 0; dim < index.size(); ++dim) {
    elements += index.begin()[dim] * tensor.strides[dim];
  }
  for (Buffer& buffer : buffers_) {
    const uintptr_t offset = reinterpret_cast<uintptr_t>(tensor.data) -
                             reinterpret_cast<uintptr_t>(buffer.memory.data());
    if (offset < buffer.before.size() + (tensor.element_count() == 0 ? 1 : 0)) {
      return {buffer, static_cast<int64_t>(offset) + elements * GetElementBytes(tensor.dtype)};
    }
  }
  std::abort();
}

void Workspace::SetValue(const Tensor& tensor, ElementIndex index, double value) {
  SetBits(tensor, index, EncodeValue(tensor.dtype, RoundToType(tensor.dtype, value)));
}

void Workspace::SetBits(const Tensor& tensor, ElementIndex index, uint64_t bits) {
  const BufferLocation location = LocateElement(tensor, index);
  std::memcpy(&location.buffer.before.at(location.offset), &bits, GetElementBytes(tensor.dtype));
}

double Workspace::GetValue(const Tensor& tensor, ElementIndex index) {
  return DecodeValue(tensor.dtype, GetBits(tensor, index));
}

uint64_t Workspace::GetBits(const Tensor& tensor, ElementIndex index) {
  const BufferLocation location = LocateElement(tensor, index);
  uint64_t bits = 0;
  std::memcpy(&bits, &location.buffer.before.at(location.offset), GetElementBytes(tensor.dtype));
  return bits;
}

absl::Status Workspace::RunWithFlag(const Tensor& flag,
                                    const std::function<absl::Status(Stream)>& launch) {
  KVKEEP_ASSIGN_OR_RETURN(const DeviceResource owned_stream, device_.CreateStream());
  const Stream stream{owned_stream.data()};
  for (Buffer& buffer : buffers_) {
    buffer.after = buffer.expected_after = buffer.before;
    KVKEEP_RETURN_IF_ERROR(device_.CopyMemory(buffer.memory.data(), buffer.before.data(),
                                              std::ssize(buffer.before), stream));
  }
  const absl::Status launch_status = launch(stream);
  for (Buffer& buffer : buffers_) {
    KVKEEP_RETURN_IF_ERROR(device_.CopyMemory(buffer.after.data(), buffer.memory.data(),
                                              std::ssize(buffer.after), stream));
  }
  KVKEEP_RETURN_IF_ERROR(device_.SynchronizeStream(stream));
  KVKEEP_RETURN_IF_ERROR(launch_status);
  return ErrorFlagStatus(static_cast<int32_t>(ConsumeResult(flag, {0})));
}

uint64_t Workspace::ConsumeResult(const Tensor& tensor, ElementIndex index) {
  const BufferLocation location = LocateElement(tensor, index);
  uint64_t bits = 0;
  std::memcpy(&bits, &location.buffer.after.at(location.offset), GetElementBytes(tensor.dtype));
  std::memcpy(&location.buffer.expected_after[location.offset], &bits,
              GetElementBytes(tensor.dtype));
  return bits;
}

void Workspace::RecordMismatch(const Tensor& tensor, ElementIndex index, double actual,
                               double expected) {
  if (!failure_.empty()) return;
  failure_ = absl::StrFormat("%s at (%s) is %.9g; expected %.9g", DescribeTensor(tensor),
                             absl::StrJoin(index, ", "), actual, expected);
}

void Workspace::ExpectValue(const Tensor& tensor, ElementIndex index, double value,
                            double tolerance) {
  const double actual = DecodeValue(tensor.dtype, ConsumeResult(tensor, index));
  const bool is_within_tolerance = actual >= RoundToType(tensor.dtype, value - tolerance) &&
                                   actual <= RoundToType(tensor.dtype, value + tolerance);
  if (std::isnan(value) ? !std::isnan(actual) : !is_within_tolerance) {
    RecordMismatch(tensor, index, actual, value);
  }
}

void Workspace::ExpectBits(const Tensor& tensor, ElementIndex index, uint64_t bits) {
  const uint64_t actual = ConsumeResult(tensor, index);
  if (actual != bits)
    RecordMismatch(tensor, index, DecodeValue(tensor.dtype, actual),
                   DecodeValue(tensor.dtype, bits));
}

testing::AssertionResult Workspace::VerifyResults() {
  if (!failure_.empty()) return testing::AssertionFailure() << failure_;
  for (size_t i = 0; i < buffers_.size(); ++i) {
    const Buffer& buffer = buffers_[i];
    if (buffer.after == buffer.expected_after) continue;
    return testing::AssertionFailure()
           << "byte "
           << std::ranges::mismatch(buffer.after, buffer.expected_after).in1 - buffer.after.begin()
           << " of allocation " << i << " changed";
  }
  return testing::AssertionSuccess();
}

std::vector<uint8_t> Workspace::GetMemoryContents() const {
  std::vector<uint8_t> bytes;
  for (const Buffer& buffer : buffers_) {
    bytes.append_range(buffer.after);
  }
  return bytes;
}

void DeviceTest::SetUp() {
  const absl::StatusOr<Device*> device = Device::Open({GetParam(), 0});
  if (!device.ok()) GTEST_SKIP() << "no GPU: " << device.status().message();
  device_ = *device;
}

void DeviceTest::ForEachSeed(uint32_t seeds, const std::function<void(Workspace&)>& run_case) {
  for (uint32_t seed = 0; seed < seeds && !HasFailure(); ++seed) {
    SCOPED_TRACE(testing::Message() << "seed " << seed);
    Workspace workspace(device(), seed);
    run_case(workspace);
    EXPECT_TRUE(workspace.VerifyResults());
    if (!device().id().is_cuda()) continue;
    Workspace on_cpu(GetCpuDevice(), seed);
    run_case(on_cpu);
    EXPECT_TRUE(workspace.GetMemoryContents() == on_cpu.GetMemoryContents())
        << "the CPU and GPU results differ";
  }
}

}  // namespace kvkeep
