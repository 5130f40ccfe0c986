#pragma once

#include "formats/io/bytes.h"
#include "formats/tensor/dtype.h"
#include "formats/tensor/layout.h"

namespace pt2kit {

struct CastTally;

/// Bytes in a GPU's memory. Every read waits for the GPU, so a view is gathered and cast there, and comes down at once.
class DeviceBytes : public ByteSource {
 public:
  using ByteSource::ByteSource;

  const DeviceBytes* on_device() const final { return this; }
  /// Reads a range of a view as `to`, and counts what the cast meets if `tally` is given. Returns false, with nothing
  /// read, if the GPU cannot do that.
  virtual bool read_view(DType dtype, const Layout& layout, Range range, DType to, std::byte* out,
                         CastTally* tally) const = 0;
};

}  // namespace pt2kit
