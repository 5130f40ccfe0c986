#include "lib/fill/placeholder_homes.h"

#include <algorithm>

namespace pt2kit {
namespace {

/// The graph was traced with the declared strides, so they stay. The offset goes, since NativeRT ignores it. `housed`
/// lists the tensor's other names that got a new home.
void give_home(Target& result, WeightId id, const std::vector<WeightId>& housed) {
  Weight& weight = result.at(id);
  weight.meta.layout.offset = 0;
  Home home{result.storages.size(), weight.meta.dtype, weight.meta.layout};
  const auto mate = std::ranges::find_if(housed, [&](WeightId other_id) {
    const Weight& other = result.at(other_id);
    return other_id.model == id.model && other.in_constants() == weight.in_constants() &&
           other.meta.dtype == home.dtype && other.meta.layout.same_view(home.layout);
  });
  if (mate != housed.end()) {
    home.storage = result.at(*mate).homes[0].storage;
  } else {
    result.storages.push_back({zero_bytes(bytes_of(home.layout.extent(), home.dtype))});
  }
  std::erase_if(weight.homes,
                [&](const Home& old) { return weight.byte_count() == 0 || result.storages[old.storage].is_xl; });
  weight.homes.insert(weight.homes.begin(), std::move(home));
}

}  // namespace

bool can_adopt_home(const Target& target, const Weight& weight) {
  if (weight.homes.empty()) return false;
  const Home& home = weight.homes[0];
  const Storage& storage = target.storages[home.storage];
  return storage.is_whole_entry() && storage.is_xl && home.dtype == weight.meta.dtype &&
         home.layout.same_view(weight.meta.layout);
}

void give_homes(Plan& plan, const std::vector<WeightId>& names) {
  std::vector<WeightId> housed;
  for (const WeightId id : names) {
    const Weight& weight = plan.source().at(id);
    const bool needs_home = weight.is_placeholder() && !can_adopt_home(plan.source(), weight);
    // An empty tensor may share its entry with placeholders, and PyTorch would give it their dtype.
    const bool is_empty_on_meta = weight.byte_count() == 0 && weight.meta.opaque.empty() &&
                                  (weight.meta.device.is_meta() || weight.homes.empty());
    if (needs_home || is_empty_on_meta) give_home(plan.reshape(), id, housed);
    if (needs_home) housed.push_back(id);
    if (!weight.is_placeholder()) continue;
    plan.reshape().at(id).content = Weight::Content::values;
    plan.restructured.insert(id.model);
  }
}

}  // namespace pt2kit
