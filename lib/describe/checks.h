#pragma once

#include "formats/pt2/archive.h"
#include "pt2kit/verify.h"

namespace pt2kit {

constexpr std::string_view kFetchAgain = "fetch or export it again";

inline void add_fault(VerifyReport& report, std::string subject, std::string problem, std::string_view remedy) {
  report.findings.push_back(
      {.subject = std::move(subject), .problem = std::move(problem), .remedy = std::string(remedy)});
}

/// Adds a finding, which is a fault or a warning.
inline void add_finding(VerifyReport& report, bool is_fault, std::string subject, std::string problem,
                        std::string_view remedy) {
  add_fault(report, std::move(subject), std::move(problem), remedy);
  report.findings.back().is_fault = is_fault;
}

/// Finds stray files, and files that have no CRC.
void check_container(const Container& container, VerifyReport& report);

/// Reads each floating weight once. An audit takes the CRCs of the same reads.
void find_non_finite(const Target& target, const std::vector<size_t>& models, bool are_allowed, Job& job,
                     VerifyReport& report);

/// Fails unless a channel's deltas fit the weights that they patch. Only a read of whole chunks shows that.
void check_patched_weights(const Target& version, const Job& job);
/// Names the tensors in each damaged entry, if the archive could be read.
void report_damage(const std::vector<std::string>& damaged, const Target* target, VerifyReport& report);

/// Checks that a model's graph, configs, placeholders and devices agree. It reads no weight.
void check_model(const Archive& archive, const Model& model, const VerifyOptions& options, VerifyReport& report);

/// Lists what loading would import or run: the names in pickles, native libraries, and operators outside ATen.
void list_code(const Archive& archive, const std::vector<size_t>& models, bool strict, VerifyReport& report);
/// Makes the same list for the files of a checkpoint.
void list_code(const InputFiles& files, bool strict, VerifyReport& report);

}  // namespace pt2kit
