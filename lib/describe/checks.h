#pragma once

#include "formats/pt2/archive.h"
#include "pt2kit/verify.h"

namespace pt2kit {

constexpr std::string_view kFetchAgain = "fetch or export the archive again";

/// Finds stray files, and files that have no CRC.
void check_container(const Container& container, VerifyReport& report);

/// Reads each floating weight once. An audit takes the CRCs of the same reads.
void find_nans(const Archive& archive, const std::vector<size_t>& models, Job& job, VerifyReport& report);

/// Names the tensors in each damaged entry, if the archive could be read.
void report_damage(const std::vector<std::string>& damaged, const Archive* archive, VerifyReport& report);

/// Checks that a model's graph, configs, placeholders and devices agree. It reads no weight.
void check_model(const Archive& archive, const Model& model, const VerifyOptions& options, VerifyReport& report);

/// Lists what loading would import or run: the names in pickles, native libraries, and operators outside ATen.
void list_code(const Archive& archive, const std::vector<size_t>& models, bool strict, VerifyReport& report);

}  // namespace pt2kit
