#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "pt2kit/error.h"
#include "pt2kit/execution.h"

namespace pt2kit {

struct VerifyOptions {
  std::string model;
  /// Makes it a fault for a pickle to import more than plain tensors need.
  bool strict = false;
  /// The device that the archive must load onto. Empty accepts any.
  std::string device;
  /// Where the state dict lies in a checkpoint that holds several.
  std::string key = {};
  /// Makes it a fault for compiled code to need what this machine lacks.
  bool host = false;
  /// Makes NaNs and infinities warnings instead of faults.
  bool allow_nan = false;
};

struct Finding {
  bool is_fault = true;  // A finding that is no fault is a warning.
  std::string subject;   // The tensors, the entry or the model.
  std::string problem;
  std::string remedy;
};

struct PickleImport {
  std::string entry;
  std::string name;
  bool is_plain = false;  // Whether plain tensors need this import.
};

struct VerifyReport {
  std::vector<Finding> findings;
  // What loading the archive would run.
  std::vector<PickleImport> imports;
  std::vector<std::string> libraries;
  std::vector<std::string> custom_operators;
  uint64_t bytes_checked = 0;

  bool passed() const {
    for (const Finding& finding : findings) {
      if (finding.is_fault) return false;
    }
    return true;
  }
};

/// Reads all of an archive or a checkpoint, and reports what would go wrong in a deployment. Nothing in it is run.
PT2KIT_API VerifyReport verify(const std::filesystem::path& archive, const VerifyOptions& options = {},
                               const Execution& execution = {});

}  // namespace pt2kit
