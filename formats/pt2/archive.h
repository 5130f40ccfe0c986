#pragma once

#include "formats/pt2/container.h"
#include "formats/target/target.h"

namespace pt2kit {

/// A validated description of an archive. No weight has been read.
struct Archive : Target {
  Container container;
};

/// The entry that a weight's config names.
inline std::string entry_name_of(const Weight& weight) {
  return std::string(weight.in_constants() ? kConstantsFolder : kWeightsFolder) + weight.path_name;
}

struct ReadOptions {
  CrcAudit* audit = nullptr;
  /// If this list is given, a tensor that contradicts its storage is listed here and made opaque, instead of failing
  /// the read.
  std::vector<std::string>* faults = nullptr;
};

Archive read_archive(Container container, const ReadOptions& options = {});

}  // namespace pt2kit
