#pragma once

#include "lib/extract/extraction.h"

namespace pt2kit {

/// The tensors of one model of a folder, and the file below the new folder where its loader looks for them.
struct ExtractedModel {
  Path file;
  Extraction extraction;
  bool may_be_sharded = true;
};

/// Plans an extraction for each model of a source. The rules for names apply only to the main model.
std::vector<ExtractedModel> plan_models(const Source& source, const ExtractOptions& options);

/// Judges every extraction, and returns one report for all. Call it once the tensors are written.
ChangeReport judge_models(std::vector<ExtractedModel>& models, const ValueRules& rules);

/// A file of the source's folder as it goes with the extracted weights, or null if it does not. A config follows
/// `--dtype` and `--dequantize`.
Bytes extracted_file(const Path& name, const Bytes& content, const ExtractOptions& options);

}  // namespace pt2kit
