#include <algorithm>
#include "formats/io/json.h"
#include "formats/support/fail.h"
#include "formats/support/text.h"
#include "lib/logical/scales.h"
#include "lib/logical/schemes/stored_model.h"

namespace pt2kit {
namespace {

/// The block that DeepSeek chose, and that every kernel takes.
constexpr int64_t kUsualBlock = 128;

Shape fp8_block(const StoredModel& model, const StoredModel::Item& codes, const StoredModel::Item& scales) {
  const Json& sizes = member_or_null(model.config(), "weight_block_size");
  if (sizes.is_array() && sizes.size() == 2 && sizes[0].is_number_integer() && sizes[1].is_number_integer())
    return block_in(codes.shape(), to_integer(sizes[0]), to_integer(sizes[1]));
  if (!sizes.is_null())
    fail_invalid("config.json: expected two whole numbers as weight_block_size, found {}", printable(dump_json(sizes)));
  const Shape usual = block_in(codes.shape(), kUsualBlock, kUsualBlock);
  return fits_blocks(scales.shape(), codes.shape(), usual) ? usual : block_in(codes.shape(), 0, 0);
}

}  // namespace

void find_block_fp8(const StoredModel& model, std::vector<QuantizedWeight>& found) {
  const bool is_named = model.method() == "fp8";
  for (const StoredModel::Item& codes : model.items()) {
    if (codes.dtype() != DType::float8_e4m3fn || codes.shape().size() < 2 || codes.count() == 0) continue;
    const StoredModel::Item* inverse = model.find(codes.name + "_scale_inv");
    const StoredModel::Item* scales = inverse == nullptr && is_named ? model.find(codes.name + "_scale") : inverse;
    if (scales == nullptr && is_named && leaf_name(codes.name) == "weight")
      scales = model.find(name_in(parent_module(codes.name), "scale"));
    if (scales == nullptr || !is_floating(scales->dtype())) continue;
    const bool has_powers_of_two =
        member_or_null(model.config(), "scale_fmt") == "ue8m0" || scales->dtype() == DType::float8_e8m0fnu;
    const Shape block = fp8_block(model, codes, *scales);
    if (!fits_blocks(scales->shape(), codes.shape(), block)) continue;
    QuantizedWeight& weight =
        found.emplace_back(block_weight(codes.name, "FP8", codes, scales, nullptr, block,
                                        inverse == nullptr || has_powers_of_two ? Recipe::vllm : Recipe::transformers));
    block_scheme_of(weight).has_powers_of_two = has_powers_of_two;
    if (!is_named) weight.recipe.clear();
    add_activation_scales(model, weight);
  }
}

}  // namespace pt2kit
