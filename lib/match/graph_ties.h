#pragma once

#include "formats/pt2/target.h"

namespace pt2kit {

struct WeightUse {
  /// The weights that some node reads or the graph returns.
  std::set<std::string_view> used;
  /// Pairs of an unused parameter and the one that its module reads instead. An export on the meta device loses
  /// shared storage, and this is the trace that a tie leaves.
  std::vector<std::pair<std::string_view, std::string_view>> ties;
};

WeightUse find_weight_use(const Program& program);

}  // namespace pt2kit
