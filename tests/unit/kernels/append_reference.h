// Generates random batches for the append kernels, and computes their expected outputs in float64.
#pragma once

#include <array>
#include <vector>

#include "kernels/ops/append_args.h"
#include "tests/unit/kernels/workspace.h"

namespace kvkeep {

struct TokenCase {
  int64_t slot = -1;  // The token's cache slot, or -1 if the token is not stored.
  std::array<int64_t, 3> positions = {};
  bool skipped = false;
};

struct BatchCase {
  int64_t pages = 0;
  int64_t page_tokens = 0;
  std::vector<TokenCase> tokens;
  // The query lengths of the sequences that are not skipped, if the batch has a page table.
  Dims query_lengths;
  Dims lengths;
  Placement placement;
  Rotation rotation;
  std::vector<int32_t> axes;  // The storage for `rotation.mrope_axes`.
};

// Returns a batch of `tokens` tokens that are addressed by slot, some of which are padding.
BatchCase MakeSlotBatch(Workspace& workspace, int64_t tokens);
// Returns a batch with a page table and a random combination of the optional lists. The first
// `skipped` sequences have no tokens in the batch.
BatchCase MakePageTableBatch(Workspace& workspace, int64_t skipped);
// Adds angles in a random format to `batch`. The cosines and sines are arbitrary random values,
// because the kernels do not depend on their being consistent.
void AddRotation(Workspace& workspace, int64_t rotary_dim, BatchCase& batch);
// Returns a random scale, which is either a host value or a device tensor.
Scale MakeRandomScale(Workspace& workspace);
double GetScaleValue(Workspace& workspace, const Scale& scale);

struct Head {
  std::vector<double> values;
  double tolerance = 0;  // The error bound of the float32 arithmetic.
};

// Returns elements [begin, begin + size) of one head of a [tokens, heads, dim] tensor.
Head ReadHead(Workspace& workspace, const Tensor& tensor, int64_t token, int64_t head,
              int64_t begin, int64_t size);
void NormalizeHead(Workspace& workspace, const Tensor& weight, double epsilon, double offset,
                   Head& head);
void RotateHead(Workspace& workspace, const BatchCase& batch, int64_t token, int64_t rotary_dim,
                Head& head);
// Expects `head` at element `begin` of `tensor[token, index]`, multiplied by `scale` if `tensor` is
// fp8.
void ExpectHead(Workspace& workspace, const Head& head, const Tensor& tensor, int64_t token,
                int64_t index, int64_t begin, double scale);
// Calls ExpectHead for row `slot` of `cache`, unless `slot` is -1 or `cache` is absent.
void ExpectCachedHead(Workspace& workspace, const Head& head, const Tensor& cache, int64_t slot,
                      int64_t index, int64_t begin, double scale);

}  // namespace kvkeep
