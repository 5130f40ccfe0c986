#include "lib/plan/quantization.h"

#include <cmath>
#include "formats/support/text.h"
#include "lib/logical/find_quantized.h"

namespace pt2kit {
namespace {

std::unique_ptr<Codec> codec_for(const QuantizedWeight& weight, std::optional<Recipe> recipe, DType given_as) {
  if (!recipe && weight.recipe.empty())
    refuse("it is {}, and no config.json says by which library; choose with --recipe transformers or --recipe vllm",
           weight.scheme);
  std::unique_ptr<Codec> codec = weight.codec->clone();
  for (const QuantizedWeight::Study& study : weight.studies) study(weight, *codec);
  if (recipe && !codec->follow(*recipe, given_as))
    refuse("it is {}, which --recipe {} does not make", weight.scheme, name_of(*recipe));
  return codec;
}

}  // namespace

void check_takes_floats(const QuantizedWeight& weight) {
  if (!weight.is_known()) refuse("it is {}; those take their own bytes and packed deltas", unknown_scheme_text(weight));
  if (!weight.refusal.empty()) refuse("{}", weight.refusal);
}

const QuantizedWeight* same_layout_source(const QuantizedWeight& weight, const NamedTensor& source) {
  const QuantizedWeight* other = source.quantized.get();
  // A map may have transposed the tensor since it was decoded.
  return other != nullptr && other->values && other->values->is_alias_of(source.tensor) &&
                 weight.has_layout_of(*other) && weight.refusal == other->refusal
             ? other
             : nullptr;
}

Codes encode(Quantization& quantization, std::optional<Recipe> recipe, const Tensor& values, DType given_as,
             std::optional<Unquantized::Previous> previous) {
  const QuantizedWeight& weight = *quantization.weight;
  const std::shared_ptr<const Codec> codec = quantization.codec = codec_for(weight, recipe, given_as);
  quantization.floats = values;
  const std::optional<Recipe> followed = codec->recipe();
  quantization.recipe = followed ? name_of(*followed) : weight.recipe;
  return codec->encode({values, quantization.tally, std::move(previous)});
}

Tensor values_for(const QuantizedPart& part, const Codes& codes) {
  if (part.role == QuantizedPart::Role::codes) return codes.codes;
  return (part.role == QuantizedPart::Role::scales ? codes.scales : codes.zero_points).value_or(Tensor());
}

void judge_quantization(const Quantization& quantization, std::string_view label, std::string_view source,
                        Faults& faults) {
  if (quantization.tally->figures().unsound > 0)
    faults.add("{}: the values from {} cannot be quantized: one is not finite, or too large for a scale", label,
               source);
}

TensorChange with_quantization(TensorChange change, const Quantization& quantization) {
  const EncodeTally::Figures& figures = quantization.tally->figures();
  change.name = quantization.weight->name;
  change.elements = quantization.elements;
  change.scheme = quantization.weight->scheme;
  change.recipe = quantization.recipe;
  change.max_error = figures.error.largest;
  change.relative_error =
      figures.error.squares == 0 ? 0 : std::sqrt(figures.error.squares / figures.error.squares_of_exact);
  if (quantization.recipe.empty()) change.from = change.to;
  if (figures.changed == 0) return change;
  // Codes may have been read more than once, as for an undo.
  const double share = static_cast<double>(figures.erased) / static_cast<double>(figures.changed);
  change.erased_share = share;
  change.erased =
      static_cast<uint64_t>(std::llround(share * static_cast<double>(std::min(figures.changed, change.elements))));
  return change;
}

void report_quantizations(const std::vector<const Quantization*>& all, std::vector<std::string>& notes) {
  uint64_t requantized = 0;
  std::vector<std::string> names;
  bool is_calibrated = false;
  for (const Quantization* one : all) {
    requantized += one->requantized;
    if (one->requantized > 0) names.push_back(one->weight->name);
    is_calibrated |= one->weight->is_calibrated && !one->recipe.empty();
  }
  if (requantized > 0)
    notes.push_back(
        fmt::format("{} of {} that the delta does not give are requantized from their present codes, since their rows "
                    "share scales with the new ones",
                    counted(requantized, "value"), first_few(std::move(names))));
  if (is_calibrated)
    notes.emplace_back("the scales of activations are calibration data, and quantizing leaves them as they are");
}

}  // namespace pt2kit
