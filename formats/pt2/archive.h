#pragma once

#include "formats/pt2/target.h"

namespace pt2kit {

/// A validated description of an archive. No weight has been read.
struct Archive : Target {
  Container container;
};

struct ReadOptions {
  CrcAudit* audit = nullptr;
  /// If set, a tensor that contradicts its storage is noted here and made opaque, instead of failing the read.
  std::vector<std::string>* faults = nullptr;
};

Archive read_archive(Container container, const ReadOptions& options = {});

}  // namespace pt2kit
