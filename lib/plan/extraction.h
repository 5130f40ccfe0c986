#pragma once

#include "lib/open/source.h"
#include "lib/plan/output_tensor.h"
#include "pt2kit/extract.h"

namespace pt2kit {

/// The tensors that `extract` writes, under their new names.
struct Extraction {
  std::string source;
  std::vector<OutputTensor> tensors;
  Metadata metadata = {};
  ChangeReport report = {};
};

/// What `--dtype` names. Nothing if it is empty.
std::optional<DType> chosen_dtype(std::string name);

Extraction plan_extraction(const Source& source, const ExtractOptions& options);

/// Call once the tensors are written. Refuses what their casts could not carry over, and lists them in the report.
void judge(Extraction& extraction, bool saturate);

}  // namespace pt2kit
