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

StorageEdits Plan::edits_by_storage() const {
  StorageEdits edits;
  for (size_t index = 0; index < result().storages.size(); ++index) {
    if (result().storages[index].is_patched) edits[index];
  }
  for (const Change& change : changes) {
    const std::vector<Home>& homes = result().at(change.id).homes;
    for (const Home& home : homes) {
      edits[home.storage].push_back({.dtype = home.dtype,
                                     .layout = home.layout,
                                     .step = change.step,
                                     .edit = change.edit,
                                     .outcome = change.outcome.get(),
                                     .counted = &home == homes.data()});
    }
  }
  return edits;
}

}  // namespace pt2kit
