#pragma once

#include "formats/pt2/archive.h"
#include "pt2kit/verify.h"

namespace pt2kit {

/// Checks that a model's graph, configs, placeholders and devices agree. It reads no weight.
void check_model(const Archive& archive, const Model& model, const VerifyOptions& options, VerifyReport& report);

/// Lists what loading would import or run: the names in pickles, native libraries, and operators outside ATen.
void list_code(const Archive& archive, const std::vector<size_t>& models, bool strict, VerifyReport& report);

}  // namespace pt2kit
