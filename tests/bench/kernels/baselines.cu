// The baseline kernels of the kernel benchmark, exported for ctypes. Each entry point launches on
// the current device and returns a cudaError_t. Pointers must be 16-byte aligned, and sizes
// multiples of 16.

#include <cuda_runtime.h>

#include <cstdint>

namespace {

constexpr int kThreads = 256;

// Each thread reads 16 bytes, and writes 16 bytes, or 8 if `kHalve` is set.
template <bool kHalve>
__global__ void BareCopyKernel(void* destination, const uint4* source, int64_t vectors) {
  const int64_t i = int64_t{blockIdx.x} * kThreads + threadIdx.x;
#if __CUDA_ARCH__ >= 900
  cudaTriggerProgrammaticLaunchCompletion();
  cudaGridDependencySynchronize();
#endif
  if (i >= vectors) return;
  const uint4 value = source[i];
  if constexpr (kHalve) {
    static_cast<uint2*>(destination)[i] = {value.x ^ value.y, value.z ^ value.w};
  } else {
    static_cast<uint4*>(destination)[i] = value;
  }
}

// A thread block copies one tile of one layer's keys and values for one destination.
__global__ void TiledBlockCopyKernel(uint4* const* keys, uint4* const* values,
                                     const int32_t* sources, const int32_t* destinations,
                                     const int32_t* ends, int32_t source_count, int64_t vectors) {
  const int64_t i = int64_t{blockIdx.z} * kThreads + threadIdx.x;
  if (i >= vectors) return;
  int32_t low = 0;
  for (int32_t high = source_count - 1; low < high;) {
    const int32_t middle = (low + high) / 2;
    if (ends[middle] > static_cast<int32_t>(blockIdx.y)) {
      high = middle;
    } else {
      low = middle + 1;
    }
  }
  const int64_t source = sources[low] * vectors + i;
  const int64_t destination = destinations[blockIdx.y] * vectors + i;
  uint4* layer_keys = keys[blockIdx.x];
  uint4* layer_values = values[blockIdx.x];
  const uint4 key = layer_keys[source];
  const uint4 value = layer_values[source];
  layer_keys[destination] = key;
  layer_values[destination] = value;
}

unsigned CountTiles(int64_t vectors) { return (vectors + kThreads - 1) / kThreads; }

}  // namespace

// Launches a contiguous copy with programmatic dependent launch, which is a lower bound for the
// time of an append. `write_bytes` is `read_bytes`, or half of it to model an fp8 output.
extern "C" int kvkeep_bare_copy(void* destination, const void* source, int64_t read_bytes,
                                int64_t write_bytes, void* stream) {
  if (write_bytes != read_bytes && 2 * write_bytes != read_bytes) return cudaErrorInvalidValue;
  const int64_t vectors = read_bytes / 16;
  cudaLaunchAttribute overlap = {cudaLaunchAttributeProgrammaticStreamSerialization};
  overlap.val.programmaticStreamSerializationAllowed = 1;
  const cudaLaunchConfig_t config = {
      CountTiles(vectors), kThreads, 0, static_cast<cudaStream_t>(stream), &overlap, 1};
  return cudaLaunchKernelEx(
      &config, write_bytes == read_bytes ? BareCopyKernel<false> : BareCopyKernel<true>,
      destination, static_cast<const uint4*>(source), vectors);
}

// Launches a block copy modelled on xLLM's. `keys` and `values` are device arrays of per-layer
// addresses, the lists are int32 on the device, and `page_bytes` is the size of one page of one
// layer's keys.
extern "C" int kvkeep_xllm_block_copy(const void* keys, const void* values, int32_t layers,
                                      const int32_t* sources, const int32_t* destinations,
                                      const int32_t* ends, int32_t source_count,
                                      int32_t destination_count, int64_t page_bytes, void* stream) {
  const int64_t vectors = page_bytes / 16;
  const dim3 grid(layers, destination_count, CountTiles(vectors));
  TiledBlockCopyKernel<<<grid, kThreads, 0, static_cast<cudaStream_t>(stream)>>>(
      static_cast<uint4* const*>(keys), static_cast<uint4* const*>(values), sources, destinations,
      ends, source_count, vectors);
  return cudaGetLastError();
}
