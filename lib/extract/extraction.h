#pragma once

#include "lib/extract/output_tensor.h"
#include "lib/open/source.h"
#include "pt2kit/extract.h"

namespace pt2kit {

/// The tensors that `extract` writes, under their new names.
struct Extraction {
  std::string source;
  std::vector<OutputTensor> tensors;
  Metadata metadata = {};
  ChangeReport report = {};
};

Extraction plan_extraction(const Source& source, const ExtractOptions& options);

/// Refuses the values that the rules forbid, and lists them in the report. Call it once the tensors are written.
void judge(Extraction& extraction, const ValueRules& rules);

}  // namespace pt2kit
