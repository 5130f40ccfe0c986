#include "lib/plan/plan.h"

namespace pt2kit {

StorageEdits Plan::edits_by_storage() const {
  StorageEdits edits;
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
