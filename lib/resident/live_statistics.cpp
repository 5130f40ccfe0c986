#include "lib/resident/live_statistics.h"

#include "lib/describe/statistics.h"

namespace pt2kit {

LiveStatistics::LiveStatistics(const LiveWeights& live) : tensor_count_(live.tensors.size()) {
  for (size_t i = 0; i < live.tensors.size(); ++i) {
    const ResidentTensor& tensor = live.tensors[i];
    const Layout layout{tensor.shape, tensor.strides};
    if (layout.count() == 0) continue;
    // The order of elements does not matter here, so each tensor is read in the order of its bytes.
    const DeviceView view{.base = static_cast<std::byte*>(tensor.data.get()),
                          .dtype = live.target.at(live.ids[i]).meta.dtype,
                          .layout = layout.permuted(layout.storage_order())};
    Group& group = groups_[live.spaces.at(tensor.device).get()];
    group.tensors.push_back(i);
    group.views.push_back(view.as_real());
  }
}

std::vector<std::optional<TensorStats>> LiveStatistics::take(Job& job) const {
  std::vector<std::optional<TensorStats>> results(tensor_count_);
  for (const auto& entry : groups_) {
    const Group& group = entry.second;
    entry.first->summarize(group.views, job, [&](size_t view, const Summary& summary) {
      results[group.tensors[view]] = stats_of(summary, group.views[view].dtype);
    });
  }
  return results;
}

}  // namespace pt2kit
