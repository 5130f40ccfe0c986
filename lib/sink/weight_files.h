#pragma once

#include "lib/sink/pending_archive.h"

namespace pt2kit {

/// Makes the pending archive's storages and configs agree with the weights that the plan has filled, emptied or moved.
/// A placeholder that has a view goes to the xl folder. A model in an older layout is rewritten in the layout of
/// PyTorch 2.9, since no older layout can hold all of these.
void lay_out_weight_files(const Container& container, Plan& plan, PendingArchive& pending);

}  // namespace pt2kit
