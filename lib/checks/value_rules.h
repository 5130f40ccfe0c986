#pragma once

#include "formats/numeric/element.h"
#include "formats/support/fail.h"
#include "formats/support/job.h"
#include "formats/target/target.h"
#include "pt2kit/changes.h"

namespace pt2kit {

/// Which infinities a tensor may hold. No tensor may hold a NaN.
enum class Infinities : uint8_t {
  none,
  negative,  // An attention mask holds negative infinities.
  any,
};

/// The rule for a tensor of which only the name is known.
Infinities allowed_infinities(const std::string& name);
/// The rule for a weight. A graph says whether it is a parameter, and otherwise the name does.
Infinities allowed_infinities(const Target& target, WeightId id);

/// The special values that were met while one tensor was moved.
struct MetValues {
  std::string label;
  std::string source;  // The source is empty for values that the tensor holds already.
  DType from = DType::uint8;
  DType to = DType::uint8;
  CastTally tally = {};
  Infinities allowed = Infinities::none;
  std::string_view holds = "it holds";
};

/// The values that the tensor may not hold, as "2 NaNs and 1 infinite value". Empty if there are none.
std::string forbidden_values(const MetValues& met);

/// Adds a fault for each kind of value that the rules do not let in. Every command's values are judged here.
void judge_values(const MetValues& met, const ValueRules& rules, Faults& faults, ChangeReport& report);

/// A tensor whose stored values are to be judged.
struct StoredValues {
  MetValues met;
  Tensor values;
};

/// The floats of some models' weights, and the scales of their quantized weights.
std::vector<StoredValues> stored_floats(const Target& target, const std::vector<size_t>& models);

/// Reads each tensor once, and fills in its tally.
void count_non_finite(std::vector<StoredValues>& tensors, Job& job);

}  // namespace pt2kit
