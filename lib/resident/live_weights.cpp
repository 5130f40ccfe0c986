#include "lib/resident/live_weights.h"

namespace pt2kit {

PendingWrites::~PendingWrites() {
  for (const auto& [device, space] : spaces_) {
    if (!finished_) space->abandon();
  }
}

void PendingWrites::finish() {
  for (const auto& [device, space] : spaces_) space->finish();
  finished_ = true;
}

}  // namespace pt2kit
