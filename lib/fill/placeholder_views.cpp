#include "lib/fill/placeholder_views.h"

#include <algorithm>

namespace pt2kit {
namespace {

/// The graph was traced with the declared strides, so they stay. The offset is dropped, since NativeRT ignores it.
/// `housed` lists the tensor's other names that got a new view.
void give_view(Target& result, WeightId id, const std::vector<WeightId>& housed) {
  Weight& weight = result.at(id);
  weight.meta.layout.offset = 0;
  StorageView view{result.storages.size(), weight.meta.dtype, weight.meta.layout};
  const auto mate = std::ranges::find_if(housed, [&](WeightId other_id) {
    const Weight& other = result.at(other_id);
    return other_id.model == id.model && other.in_constants() == weight.in_constants() &&
           other.meta.dtype == view.dtype && other.meta.layout.same_view(view.layout);
  });
  if (mate != housed.end()) {
    view.storage = result.at(*mate).views[0].storage;
  } else {
    result.storages.push_back({zero_bytes(bytes_of(view.layout.extent(), view.dtype))});
  }
  std::erase_if(weight.views,
                [&](const StorageView& old) { return weight.byte_count() == 0 || result.storages[old.storage].is_xl; });
  weight.views.insert(weight.views.begin(), std::move(view));
}

}  // namespace

bool can_adopt_view(const Target& target, const Weight& weight) {
  if (weight.views.empty()) return false;
  const StorageView& view = weight.views[0];
  const Storage& storage = target.storages[view.storage];
  return storage.is_whole_entry() && storage.is_xl && view.dtype == weight.meta.dtype &&
         view.layout.same_view(weight.meta.layout);
}

void give_views(Plan& plan, const std::vector<WeightId>& names) {
  std::vector<WeightId> housed;
  for (const WeightId id : names) {
    const Weight& weight = plan.source().at(id);
    const bool needs_view = weight.is_placeholder() && !can_adopt_view(plan.source(), weight);
    // An empty tensor may share its entry with placeholders, and PyTorch would give it their dtype.
    const bool is_empty_on_meta = weight.byte_count() == 0 && weight.meta.opaque.empty() &&
                                  (weight.meta.device.is_meta() || weight.views.empty());
    if (needs_view || is_empty_on_meta) give_view(plan.reshape(), id, housed);
    if (needs_view) housed.push_back(id);
    if (!weight.is_placeholder()) continue;
    plan.reshape().at(id).content = Weight::Content::values;
    plan.restructured.insert(id.model);
  }
}

}  // namespace pt2kit
