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

Unquantized Quantization::unquantized(Tensor values, std::optional<Unquantized::Previous> previous) const {
  return {std::move(values), tally, std::move(previous), [scale = global_scale] { return scale->value(); }};
}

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
  return codec->encode(quantization.unquantized(values, std::move(previous)));
}

Tensor values_for(const QuantizedWeight& weight, const QuantizedPart& part, const Codes& codes) {
  switch (part.role) {
    case QuantizedPart::Role::codes: return codes.codes;
    case QuantizedPart::Role::scales: return codes.scales.value_or(Tensor());
    case QuantizedPart::Role::global_scale: return codes.global_scale.value_or(Tensor());
    case QuantizedPart::Role::shape: {
      std::string sizes;
      for (const int64_t size : weight.shape) append(sizes, size);
      return Tensor::view(DType::int64, memory_bytes(part.name, std::move(sizes)),
                          Layout::row_major({std::ssize(weight.shape)}));
    }
    default: return codes.zero_points.value_or(Tensor());
  }
}

void judge_quantization(const Quantization& quantization, std::string_view label, std::string_view source,
                        Faults& faults) {
  if (quantization.tally->figures().unsound > 0)
    faults.add("{}: the values from {} cannot be quantized: one is not finite, or too large for a scale", label,
               source);
  if (quantization.global_scale && !quantization.global_scale->refusal().empty())
    faults.add("{}: {}", label, quantization.global_scale->refusal());
}

TensorChange with_quantization(TensorChange change, const Quantization& quantization) {
  const EncodeTally::Figures& figures = quantization.tally->figures();
  change.name = quantization.weight->name;
  change.elements = quantization.elements;
  change.scheme = quantization.weight->scheme;
  const bool keeps_scale = quantization.global_scale && quantization.global_scale->is_kept();
  change.recipe = keeps_scale ? std::string(kKeepGlobalScale) : quantization.recipe;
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
  std::vector<std::string> with_kept_scales;
  bool is_calibrated = false;
  for (const Quantization* one : all) {
    requantized += one->requantized;
    if (one->requantized > 0) names.push_back(one->weight->name);
    if (one->global_scale && one->global_scale->is_kept()) with_kept_scales.push_back(one->weight->name);
    is_calibrated |= one->weight->is_calibrated && !one->recipe.empty();
  }
  if (requantized > 0)
    notes.push_back(
        fmt::format("{} of {} that the delta does not give are requantized from their present codes, since their rows "
                    "share scales with the new ones",
                    counted(requantized, "value"), first_few(std::move(names))));
  if (!with_kept_scales.empty())
    notes.push_back(fmt::format("the global scale of {} is kept, so the codes differ from those of quantizing afresh",
                                first_few(std::move(with_kept_scales))));
  if (is_calibrated)
    notes.emplace_back("the scales of activations are calibration data, and quantizing leaves them as they are");
}

}  // namespace pt2kit
