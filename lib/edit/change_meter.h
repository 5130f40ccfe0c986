#pragma once

#include <map>
#include <mutex>

#include "formats/numeric/distance.h"
#include "formats/tensor/box.h"

namespace pt2kit {

/// Gathers how far the parts of one tensor move, from all threads.
class ChangeMeter {
 public:
  struct Reading {
    Distance distance;
    int64_t elements = 0;
  };

  /// `position` and `slice` tell the tensor's parts apart, so a part that is made twice counts once.
  void add(int64_t position, const Reading& part, const Box* slice = nullptr) {
    const std::lock_guard lock(mutex_);
    parts_[{slice, position}] = part;
  }

  Reading total() const {
    Reading sum;
    for (const auto& [position, part] : parts_) {
      sum.distance.merge(part.distance);
      sum.elements += part.elements;
    }
    return sum;
  }

 private:
  std::mutex mutex_;
  std::map<std::pair<const Box*, int64_t>, Reading> parts_;
};

}  // namespace pt2kit
