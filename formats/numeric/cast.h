#pragma once

#include "formats/numeric/element.h"
#include "formats/tensor/tensor.h"

namespace pt2kit {

/// Every real type casts to every other. A type whose elements are pairs casts only to itself.
inline bool can_cast(DType from, DType to) {
  const auto has_pairs = [](DType dtype) { return is_complex(dtype) || dtype == DType::float4_e2m1fn_x2; };
  return from == to || (!has_pairs(from) && !has_pairs(to));
}

/// Casts `count` elements between arrays that do not overlap. The same dtype is copied, and its NaNs are counted.
void cast(DType from, const std::byte* in, DType to, std::byte* out, size_t count, CastTally& tally);

/// Counts NaNs and infinities. The two parts of a complex number count separately.
NonFinite count_non_finite(DType dtype, const std::byte* values, size_t count);

/// Counts the NaNs and infinities of values that keep their dtype, as `cast` would.
void tally_copied(DType dtype, const std::byte* values, size_t count, CastTally& tally);

/// Reads a range of a tensor as `to`, in blocks that stay in cache between the read and the cast.
void read_as(const Tensor& tensor, Range range, DType to, std::byte* out, CastTally& tally);

}  // namespace pt2kit
