#pragma once

#include "formats/checkpoint/tensor_set.h"
#include "formats/support/fail.h"
#include "lib/plan/global_scale.h"
#include "pt2kit/changes.h"

namespace pt2kit {

/// What happened to the values that one source gave for one quantized weight.
struct Quantization {
  std::shared_ptr<const QuantizedWeight> weight;
  std::string recipe = {};  // The recipe is empty if the values were the weight's codes already.
  uint64_t elements = 0;
  uint64_t requantized = 0;  // The values that were not given, and share a scale with a value that was.
  /// The ranges of the rows that a row delta names.
  std::optional<std::vector<Range>> named_rows = {};
  std::shared_ptr<EncodeTally> tally = std::make_shared<EncodeTally>();
  /// The floats and the codec that encodes them. The codec is null if the values were codes already.
  Tensor floats = {};
  std::shared_ptr<const Codec> codec = {};
  std::shared_ptr<GlobalScale> global_scale = {};  // The scale is null unless the codec needs one.

  /// Some of the floats, as the codec takes them.
  Unquantized unquantized(Tensor values, std::optional<Unquantized::Previous> previous = {}) const;
};

constexpr std::string_view kScaleInGraph =
    "its scale is a number in the graph, which a live model, a channel, a packed delta and compiled code cannot "
    "change; quantize it per channel, or patch the archive itself without --save-undo";

/// The library that `--recipe` names, or nothing if each weight is to follow its own.
inline std::optional<Recipe> chosen_recipe(const std::string& name) {
  return name.empty() || name == kKeepGlobalScale ? std::nullopt : std::optional(recipe_named(name));
}

/// Fails with the reason if the weight takes no floats.
void check_takes_floats(const QuantizedWeight& weight);
/// The weight that a source's tensor was decoded from, if its codes serve as they are. Otherwise null.
const QuantizedWeight* same_layout_source(const QuantizedWeight& weight, const NamedTensor& source);
/// Encodes all of a weight's values, or whole rows that have scales of their own. `given_as` is their source's dtype.
Codes encode(Quantization& quantization, std::optional<Recipe> recipe, const Tensor& values, DType given_as,
             std::optional<Unquantized::Previous> previous = {});
/// The tensor for any part of a known weight but its floats.
Tensor values_for(const QuantizedWeight& weight, const QuantizedPart& part, const Codes& codes);

// Call the next functions once the codes have been read.
void judge_quantization(const Quantization& quantization, std::string_view label, std::string_view source,
                        Faults& faults);
/// Restates the change of a weight's codes as a change of the weight.
TensorChange with_quantization(TensorChange change, const Quantization& quantization);
/// Says which values were requantized, and that calibration is left alone.
void report_quantizations(const std::vector<const Quantization*>& all, std::vector<std::string>& notes);

}  // namespace pt2kit
