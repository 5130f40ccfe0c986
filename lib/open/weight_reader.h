#pragma once

#include "lib/open/source.h"

namespace pt2kit {

/// Reads the main model's tensors of one source piece by piece, for a program that has a loader of its own. The source
/// is opened once, so a channel's deltas are fetched once. Only one thread at a time may use a reader.
class WeightReader {
 public:
  /// Unless `entry` is 0, the source is a channel without a version, and that entry of it is read.
  WeightReader(const Path& source, uint64_t entry);

  /// The tensors' names, dtypes and shapes, and for a channel the entry that is read.
  Json describe() const;
  /// Reads a range of one tensor's elements in row-major order, on all threads.
  void read(size_t index, Range elements, std::span<std::byte> out);

 private:
  // The reader may outlive the thread that opened it, so it takes no interrupt.
  Operation operation_{{}, OnDamage::ignore, nullptr};
  Location& location_;
  Source source_;
};

}  // namespace pt2kit
