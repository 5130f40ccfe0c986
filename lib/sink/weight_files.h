#pragma once

#include "lib/sink/archive_draft.h"

namespace pt2kit {

/// Makes the draft's storages and configs agree with the weights that the plan has filled, emptied or moved.
/// A placeholder that has a home goes to the xl folder. A model in an older layout is rewritten in that of
/// PyTorch 2.9, since only that one has a place for each of these.
void lay_out_weight_files(const Container& container, Plan& plan, ArchiveDraft& draft);

}  // namespace pt2kit
