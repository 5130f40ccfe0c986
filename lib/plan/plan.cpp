#include "lib/plan/plan.h"
#include <algorithm>

namespace pt2kit {

Plan::Plan(const Target& source, std::vector<size_t> chosen_models)
    : models(std::move(chosen_models)), notes(source.notes), source_(source) {
  notes.channel_mark.clear();
  for (size_t index = 0; index < source.models.size(); ++index) {
    if (std::ranges::count(models, index) == 0) bystanders.push_back(index);
  }
}

StorageEdits Plan::edits_by_storage(size_t before_step) const {
  StorageEdits edits;
  for (size_t index = 0; index < result().storages.size(); ++index) {
    if (result().storages[index].is_patched) edits[index];
  }
  for (const Change& change : changes) {
    if (change.step >= before_step) continue;
    const std::vector<Home>& homes = result().at(change.id).homes;
    for (const Home& home : homes) {
      Layout layout = change.window.value_or(home.layout);
      if (change.window) layout.offset += home.layout.offset;
      edits[home.storage].push_back({.dtype = home.dtype,
                                     .layout = std::move(layout),
                                     .step = change.step,
                                     .edit = change.edit,
                                     .outcome = change.outcome.get(),
                                     .counted = &home == homes.data()});
    }
  }
  return edits;
}

}  // namespace pt2kit
