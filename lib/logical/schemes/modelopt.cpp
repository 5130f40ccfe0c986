#include "formats/io/json.h"
#include "formats/support/text.h"
#include "lib/logical/schemes/stored_model.h"

namespace pt2kit {
namespace {

/// Whether ModelOpt has moved factors between the layers, as its AWQ, SmoothQuant and SVDQuant do.
bool has_moved_factors(const StoredModel& model) {
  const Json& algorithm = member_or_null(model.config(), "quant_algo");
  const auto is_factor = [](const StoredModel::Item& item) { return leaf_name(item.name) == "pre_quant_scale"; };
  return (algorithm.is_string() && matches_any({"*AWQ*", "*SQ*", "*SVD*"}, to_text(algorithm))) ||
         std::ranges::any_of(model.items(), is_factor);
}

std::optional<QuantizedWeight> fp8_weight(const StoredModel& model, const StoredModel::Item& codes,
                                          const StoredModel::Item& scales) {
  const Shape block = scales.count() == 1 ? codes.shape() : block_in(codes.shape(), 1, 0);
  if (codes.dtype() != DType::float8_e4m3fn || scales.dtype() != DType::float32 || codes.shape().size() != 2 ||
      !fits_blocks(scales.shape(), codes.shape(), block))
    return std::nullopt;
  QuantizedWeight weight = block_weight(codes.name, "ModelOpt", codes, &scales, nullptr, block, Recipe::modelopt);
  block_scheme_of(weight).input = model.float_dtype();
  return weight;
}

}  // namespace

void find_modelopt(const StoredModel& model, std::vector<QuantizedWeight>& found) {
  if (!model.method().starts_with("modelopt") || has_moved_factors(model)) return;
  for (const StoredModel::Item& codes : model.items()) {
    const StoredModel::Item* scales = model.find(codes.name + "_scale");
    if (scales == nullptr || codes.shape().size() < 2 || codes.count() == 0) continue;
    const StoredModel::Item* global_scale = model.find(codes.name + "_scale_2");
    std::optional<QuantizedWeight> weight;
    // ModelOpt's MXFP4 has a rule of its own, which is not reproduced.
    if (global_scale != nullptr || codes.dtype() == DType::float8_e4m3fn)
      weight = micro_weight(model, codes.name, codes, *scales, global_scale, Recipe::modelopt);
    if (!weight && global_scale == nullptr) weight = fp8_weight(model, codes, *scales);
    if (weight) add_activation_scales(model, found.emplace_back(std::move(*weight)));
  }
}

}  // namespace pt2kit
