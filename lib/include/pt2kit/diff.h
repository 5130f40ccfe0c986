#pragma once

#include "pt2kit/changes.h"
#include "pt2kit/inspect.h"

namespace pt2kit {

struct DiffOptions {
  std::string model;
  /// Renaming applies to the new side, and selection to both.
  NameRules names;
  /// If either tolerance is given, values are equal when |new - old| <= atol + rtol * |old|. Otherwise bits are
  /// compared.
  std::optional<double> atol;
  std::optional<double> rtol;
  /// "change" or "relative_error", "max_error" and "changed_elements" put the largest first; "name" sorts by name.
  std::string sort = {};
  /// Where to write a page of the result.
  std::filesystem::path html = {};
  /// The checks to lift, as in `ValueRules`.
  std::vector<std::string> allow = {};
};

struct TensorDifference {
  std::string name;
  /// "added", "removed", "retyped", "reshaped", "filled", "emptied" or "changed"; or "opaque" if its values cannot be
  /// read and its bytes are not known to be equal.
  std::string change;
  std::string old_dtype;
  std::string new_dtype;
  std::vector<int64_t> old_shape;
  std::vector<int64_t> new_shape;
  // The next members are set for "changed" and "retyped".
  uint64_t elements = 0;
  uint64_t changed_elements = 0;
  uint64_t rows = 0;
  uint64_t changed_rows = 0;
  double max_error = 0;
  double relative_error = 0;  // The norm of the difference over the norm of the old values.
};

/// A file of a model's folder that differs: a config, a tokenizer, a template or model code.
struct FileDifference {
  std::string name;
  std::string change;  // "added", "removed" or "changed".
  /// The settings of a config that differ, such as "rope_theta from 10000.0 to 500000.0".
  std::vector<std::string> settings = {};

  /// One line that says all of this.
  std::string text() const {
    std::string line = name + (settings.empty() ? " is " + change : ":");
    for (const std::string& setting : settings) line += (&setting == settings.data() ? " " : "; ") + setting;
    return line;
  }
};

struct DiffReport {
  std::vector<TensorDifference> tensors;  // The tensors that differ.
  uint64_t equal_tensors = 0;
  /// Differences of models, signatures and graphs, when both sides are archives.
  std::vector<std::string> graph;
  std::vector<std::string> warnings;
  /// Differences of the other files, when both sides are the folders of models.
  std::vector<FileDifference> files = {};

  bool differs() const { return !tensors.empty() || !graph.empty() || !files.empty(); }
};

/// Compares any two archives or checkpoints.
PT2KIT_API DiffReport diff(const std::filesystem::path& old_path, const std::filesystem::path& new_path,
                           const DiffOptions& options = {}, const Execution& execution = {});

}  // namespace pt2kit
