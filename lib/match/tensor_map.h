#pragma once

#include "formats/checkpoint/tensor_set.h"
#include "formats/io/input_files.h"

namespace pt2kit {

/// A source as the rules of a `--map` file present it, if `map` names one. Only descriptions change: a stacked tensor
/// is read from its parts.
TensorSet mapped(TensorSet set, const Path& map, InputFiles& files);

}  // namespace pt2kit
