#include "formats/quantized/recipe.h"

#include <array>
#include <cmath>
#include "formats/quantized/encoding.h"
#include "formats/support/fail.h"

namespace pt2kit {
namespace {

constexpr std::array<std::string_view, 5> kRecipeNames{"transformers", "vllm", "compressed-tensors", "torchao",
                                                       "modelopt"};

/// A block's range, widened to hold zero.
struct Span {
  float low;
  float high;

  float peak() const { return std::abs(std::max(-low, high)); }
};

// PyTorch divides a number by a tensor as the tensor's reciprocal times the number.
BlockParams transformers_params(const BlockScheme& scheme, Span span) {
  const float factor = span.peak() > 0 ? 1 / span.peak() * scheme.high : 1;
  return {.scale = 1 / factor, .factor = factor};
}

BlockParams vllm_params(const BlockScheme& scheme, Span span) {
  float scale = std::max(span.peak(), 1e-4F) / scheme.high;
  if (scheme.has_powers_of_two) scale = std::exp2(std::ceil(std::log2(scale)));
  return {.scale = scale, .factor = 1 / scale};
}

BlockParams modelopt_params(const BlockScheme& scheme, Span span) {
  const float scale = span.peak() > 0 ? std::max(span.peak(), std::numeric_limits<float>::min()) / scheme.high : 1;
  return {.scale = scale, .factor = scale};
}

float unbounded_scale(const BlockScheme& scheme, Span span) {
  const float levels = scheme.high - scheme.low;
  return rounded(
      scheme.fixed_zero ? span.peak() / (levels / 2) : rounded(span.high - span.low, scheme.working) / levels,
      scheme.working);
}

BlockParams compressed_tensors_params(const BlockScheme& scheme, Span span) {
  BlockParams params{.scale = unbounded_scale(scheme, span)};
  const float zero = rounded(scheme.low - rounded(span.low / params.scale, scheme.working), scheme.working);
  if (!scheme.fixed_zero && !std::isnan(zero))
    params.zero_point = std::nearbyint(std::clamp(zero, scheme.low, scheme.high));
  if (params.scale == 0) params.scale = std::ldexp(1.0F, -static_cast<int>(info(scheme.working).format.mantissa_bits));
  params.factor = params.scale;
  return params;
}

BlockParams torchao_params(const BlockScheme& scheme, Span span) {
  float scale = unbounded_scale(scheme, span);
  if (is_floating(scheme.codes)) return {.scale = scale, .factor = scale};
  scale = std::max(scale, scheme.least_scale);
  const float zero = rounded(scheme.low - std::nearbyint(rounded(span.low / scale, scheme.working)), scheme.working);
  return {.scale = scale,
          .zero_point = scheme.fixed_zero.value_or(std::clamp(zero, scheme.low, scheme.high)),
          .factor = 1 / scale};
}

}  // namespace

std::string_view name_of(Recipe recipe) { return kRecipeNames.at(static_cast<size_t>(recipe)); }

Recipe recipe_named(std::string_view name) {
  const auto* found = std::ranges::find(kRecipeNames, name);
  if (found == kRecipeNames.end())
    fail_usage("--recipe: expected transformers, compressed-tensors, vllm, torchao, modelopt or {}, found '{}'",
               kKeepGlobalScale, printable(name));
  return static_cast<Recipe>(found - kRecipeNames.begin());
}

BlockScheme BlockScheme::of(Shape block, DType codes, DType scales, Recipe recipe) {
  const NumberFormat format = info(codes).format;
  const float high = is_floating(codes)     ? static_cast<float>(to_double(largest_code(format), format))
                     : codes == DType::int8 ? 127
                                            : 255;
  return {.block = std::move(block),
          .codes = codes,
          .scales = scales,
          .recipe = recipe,
          .low = is_floating(codes) ? -high : high - 255,
          .high = high};
}

BlockParams choose_params(const BlockScheme& scheme, const Extremes& extremes) {
  constexpr std::array kChoosers{&transformers_params, &vllm_params, &compressed_tensors_params, &torchao_params,
                                 &modelopt_params};
  if (!extremes.is_finite) return {.is_sound = false};
  const BlockParams params = kChoosers.at(static_cast<size_t>(scheme.recipe))(
      scheme, {std::min(extremes.min, 0.0F), std::max(extremes.max, 0.0F)});
  return std::isfinite(rounded(params.scale, scheme.scales)) && std::isfinite(params.factor)
             ? params
             : BlockParams{.is_sound = false};
}

size_t stage_count(const BlockScheme& scheme) {
  if (scheme.recipe != Recipe::compressed_tensors || scheme.working == DType::float32) return 1;
  return scheme.fixed_zero ? 2 : 3;
}

ValueMap stage_of(const BlockScheme& scheme, const BlockParams& params, size_t stage) {
  const bool adds_before_rounding = scheme.recipe == Recipe::compressed_tensors;
  const size_t last = stage_count(scheme) - 1;
  ValueMap map;
  if (stage == 0) {
    map.factor = params.factor;
    map.divides = adds_before_rounding || scheme.recipe == Recipe::modelopt ||
                  (scheme.recipe == Recipe::torchao && is_floating(scheme.codes));
  }
  if (adds_before_rounding && stage == std::min<size_t>(last, 1)) map.before = params.zero_point;
  if (stage < last) return map;
  map.rounds = !is_floating(scheme.codes);
  if (map.rounds && !adds_before_rounding) map.after = params.zero_point;
  map.low = scheme.low;
  map.high = scheme.high;
  return map;
}

}  // namespace pt2kit
