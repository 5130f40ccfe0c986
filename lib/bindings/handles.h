#pragma once

#include "pt2kit/channel.h"
#include "pt2kit/lent_tensors.h"
#include "pt2kit/pt2kit.h"
#include "pt2kit/resident_model.h"

// NOLINTBEGIN(readability-identifier-naming): the C header names these.
struct pt2kit_model {
  pt2kit::ResidentModel resident;
};
struct pt2kit_delta {
  pt2kit::PreparedDelta prepared;
};
struct pt2kit_lease {
  pt2kit::ResidentModel resident;
  pt2kit::Lease held;
};
struct pt2kit_loan {
  pt2kit::LentTensors tensors;
};
struct pt2kit_publisher {
  pt2kit::Publisher publisher;
};
struct pt2kit_part {
  pt2kit::PreparedPart prepared;
};
// NOLINTEND(readability-identifier-naming)
