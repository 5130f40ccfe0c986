#pragma once

#include "lib/sink/archive_draft.h"

namespace pt2kit {

/// Makes the draft's storages and configs agree with the weights of `models`, after a command has filled, emptied or
/// moved them. A placeholder that has a home goes to the xl folder. A model in an older layout is rewritten in that of
/// PyTorch 2.9, since only that one has a place for each of these.
void lay_out_weight_files(Archive& archive, const std::set<size_t>& models, ArchiveDraft& draft, ChangeReport& report);

}  // namespace pt2kit
