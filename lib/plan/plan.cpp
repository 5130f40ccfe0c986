#include "lib/plan/plan.h"
#include <algorithm>

namespace pt2kit {

Plan::Plan(const Target& source, std::vector<size_t> chosen_models)
    : models(std::move(chosen_models)), provenance(source.provenance), source_(source) {
  provenance.channel_entry.clear();
  for (size_t index = 0; index < source.models.size(); ++index) {
    if (std::ranges::count(models, index) == 0) bystanders.push_back(index);
  }
}

StorageEdits Plan::edits_by_storage(size_t before_pass) const {
  StorageEdits edits;
  for (size_t index = 0; index < result().storages.size(); ++index) {
    if (result().storages[index].is_patched) edits[index];
  }
  for (const Change& change : changes) {
    if (change.pass >= before_pass) continue;
    const std::vector<StorageView>& views = result().at(change.id).views;
    for (const StorageView& view : views) {
      Layout layout = change.window.value_or(view.layout);
      if (change.window) layout.offset += view.layout.offset;
      edits[view.storage].push_back({.dtype = view.dtype,
                                     .layout = std::move(layout),
                                     .pass = change.pass,
                                     .edit = change.edit,
                                     .outcome = change.outcome.get(),
                                     .counted = &view == views.data()});
    }
  }
  return edits;
}

}  // namespace pt2kit
