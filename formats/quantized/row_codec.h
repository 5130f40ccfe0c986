#pragma once

#include "formats/quantized/encoding.h"

namespace pt2kit {

/// An embedding table whose rows are bytes. A row of 2, 4 or 8 bits holds its codes, each of which stands for
/// `code * scale + bias`, with its scale and its bias. A row of 16 or 32 bits holds floats.
struct RowScheme {
  enum class Params : uint8_t {
    halves_first,  // FBGEMM's table-batched embeddings.
    halves_last,   // PyTorch's tables of 4 and 2 bits.
    floats_last,   // And of 8 bits.
  };

  int64_t columns = 0;
  int64_t bits = 8;
  Params params = Params::halves_first;
  int64_t alignment = 1;  // Zeros pad each row to a multiple of it.

  bool operator==(const RowScheme&) const = default;
  int64_t code_bytes() const { return (columns * bits + 7) / 8; }
  int64_t param_bytes() const { return bits > 8 ? 0 : params == Params::floats_last ? 8 : 4; }
  int64_t row_bytes() const;
};

// Neither reads anything until its result is read.

/// The bytes of each row, bit for bit as FBGEMM and PyTorch pack them.
Tensor encode_rows(const RowScheme& scheme, const Unquantized& floats);
/// In float32.
Tensor decode_rows(const RowScheme& scheme, const Tensor& rows);

}  // namespace pt2kit
