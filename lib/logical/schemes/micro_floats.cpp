// What the NVFP4 and MX weights of compressed-tensors and of ModelOpt have in common.
#include "formats/quantized/micro_codec.h"
#include "formats/support/fail.h"
#include "formats/support/text.h"
#include "lib/logical/schemes/stored_model.h"

namespace pt2kit {
namespace {

/// A key that the layers which an engine fuses into one matrix have in common, or "".
std::string fusion_of(std::string_view name) {
  constexpr std::array kFusions{
      "q_proj k_proj v_proj", "gate_proj up_proj",    "w1 w3", "wq wk wv", "wq_a wkv", "q_a_proj kv_a_proj_with_mqa",
      "in_proj_b in_proj_a",  "in_proj_qkv in_proj_z"};
  const std::string_view layer = parent_module(name);
  for (const char* fusion : kFusions) {
    if (is_word_of(fusion, leaf_name(layer))) return name_in(parent_module(layer), fusion);
  }
  return {};
}

}  // namespace

std::optional<QuantizedWeight> micro_weight(const StoredModel& model, const std::string& name,
                                            const StoredModel::Item& codes, const StoredModel::Item& scales,
                                            const StoredModel::Item* global_scale, Recipe recipe) {
  using Format = MicroScheme::Format;
  const bool has_four_bits = codes.dtype() == DType::uint8;
  const Format format = global_scale != nullptr ? Format::nvfp4 : has_four_bits ? Format::mxfp4 : Format::mxfp8;
  const bool has_dtypes = global_scale != nullptr
                              ? has_four_bits && scales.dtype() == DType::float8_e4m3fn &&
                                    global_scale->dtype() == DType::float32 && global_scale->count() == 1
                              : (has_four_bits || codes.dtype() == DType::float8_e4m3fn) &&
                                    (scales.dtype() == DType::uint8 || scales.dtype() == DType::float8_e8m0fnu);
  if (!has_dtypes) return std::nullopt;
  const MicroScheme scheme{format, recipe, model.float_dtype(), scales.dtype()};
  Shape shape = codes.shape();
  shape.back() = checked_multiply(shape.back(), scheme.codes_per_byte());
  if (shape.back() % scheme.group() != 0 || !fits_blocks(scales.shape(), shape, along_rows(shape, scheme.group())))
    return std::nullopt;
  constexpr std::array kNames{"NVFP4", "MXFP4", "MXFP8"};
  QuantizedWeight weight{.name = name,
                         .scheme = fmt::format("{} {}", recipe == Recipe::modelopt ? "ModelOpt" : name_of(recipe),
                                               kNames.at(static_cast<size_t>(format))),
                         .shape = shape,
                         .parts = {codes.as(QuantizedPart::Role::codes), scales.as(QuantizedPart::Role::scales)},
                         .codec = std::make_shared<MicroCodec>(scheme),
                         .recipe = std::string(name_of(recipe))};
  if (global_scale == nullptr) return weight;
  weight.parts.push_back(global_scale->as(QuantizedPart::Role::global_scale));
  weight.fusion = fusion_of(name);
  return weight;
}

}  // namespace pt2kit
