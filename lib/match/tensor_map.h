#pragma once

#include "formats/io/crc.h"
#include "formats/io/crc_audit.h"
#include "formats/io/file.h"
#include "formats/tensor/tensor.h"
#include "pt2kit/changes.h"

namespace pt2kit {

/// Applies the rules of a `--map` file. Only descriptions change: a stacked tensor is read from its parts.
void apply_tensor_map(const Path& map, TensorSet& set);

/// Opens a source with `--key` and `--map` applied.
TensorSet open_mapped_source(const Path& path, const NameRules& rules, CrcAudit* audit);

}  // namespace pt2kit
