#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <utility>
#include <vector>

namespace pt2kit {

/// How the names in a source are matched to an archive's. Exact names need no rule.
struct NameRules {
  /// Pairs of an old prefix and a new one. The longest old prefix wins.
  std::vector<std::pair<std::string, std::string>> rename;
  /// Pairs of an ECMAScript pattern and its replacement, applied in order after `rename`.
  std::vector<std::pair<std::string, std::string>> rename_regex;
  /// A JSON file of rules that rename, stack, concatenate and transpose. It is applied before all other rules.
  std::filesystem::path map;
  /// Globs that choose tensors. If `only` is given, every other tensor is skipped.
  std::vector<std::string> only;
  std::vector<std::string> exclude;
  /// Pairs of the archive's names that are one tensor. Only commands that write into an archive take ties.
  std::vector<std::pair<std::string, std::string>> ties;
  /// Where the state dict lies in a `torch.save` file that holds several.
  std::string key;
};

/// Which values a command takes. The options of every command that moves weights derive from this.
struct ValueRules {
  /// Clamps a value that overflows its dtype, instead of refusing it.
  bool saturate = false;
  /// Lets NaNs and infinities in.
  bool allow_nan = false;
  /// Turns every warning into a refusal.
  bool strict = false;
  /// The names of the checks to lift. A refusal gives the name, and pt2-checks(7) lists them.
  std::vector<std::string> allow = {};
  /// The library whose arithmetic quantizes floats: "transformers", "compressed-tensors", "vllm" or "torchao". If it is
  /// empty, the library that the target names is used.
  std::string recipe = {};
};

/// What happened to one tensor from one source.
struct TensorChange {
  std::string model;
  std::string name;
  std::string source;       // The file.
  std::string source_name;  // The tensor's name in the source.
  std::string form;         // "whole", "rows", "elements", "packed" or "lora".
  std::string from;         // The dtype in the source.
  std::string to;
  uint64_t elements = 0;
  double max_error = 0;
  uint64_t flushed_to_zero = 0;
  uint64_t saturated = 0;
  uint64_t nan = 0;
  uint64_t erased = 0;  // The number of a LoRA's changes that rounding undid.
  // The next members describe a quantized weight.
  std::string scheme = {};
  std::string recipe = {};    // Empty if its codes were copied.
  double relative_error = 0;  // The norm of the errors, divided by the norm of the floats.
  /// The share of the changed values that kept their codes, if the floats that they replace are known.
  std::optional<double> erased_share = {};
};

struct ChangeReport {
  std::vector<TensorChange> changes;
  std::vector<std::string> unused;     // In a source, and matched by nothing.
  std::vector<std::string> unchanged;  // The archive's tensors that were left as they were.
  std::vector<std::string> notes;
  std::vector<std::string> warnings;
  uint64_t bytes_written = 0;
};

}  // namespace pt2kit
