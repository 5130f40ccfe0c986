#pragma once

#include "formats/pt2/archive.h"

namespace pt2kit {

/// An archive or a checkpoint that is only read.
struct WeightSource {
  std::optional<Archive> archive;
  TensorSet set;
};

WeightSource open_weight_source(const Path& path, const std::string& model, const std::string& key, CrcAudit* audit,
                                const Job& job);

}  // namespace pt2kit
