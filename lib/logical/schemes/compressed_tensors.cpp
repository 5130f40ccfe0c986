#include <algorithm>
#include "formats/io/json.h"
#include "formats/quantized/packed_integer_codec.h"
#include "formats/support/fail.h"
#include "formats/support/text.h"
#include "lib/logical/scales.h"
#include "lib/logical/schemes/stored_model.h"

namespace pt2kit {
namespace {

/// The stored tensors of one layer. Only the codes and the scales are always there.
struct StoredLayer {
  std::string name;
  const StoredModel::Item& codes;
  const StoredModel::Item& scales;
  const StoredModel::Item* zero_points;
  const StoredModel::Item* shape;

  bool is_in_words() const { return codes.dtype() == DType::int32; }
};

struct GroupLayout {
  Shape shape;
  Shape block;
  bool is_symmetric = true;
  int bits = 8;
  auto operator<=>(const GroupLayout&) const = default;
};

/// The layout that the `weights` of one of the `config_groups` would give a layer.
std::optional<GroupLayout> layout_by(const Json& rules, const StoredLayer& layer) {
  const auto rule = [&](std::string_view key) -> const Json& { return member_or_null(rules, key); };
  const auto is_number = [&](const char* key) { return !rules.contains(key) || rule(key).is_number_integer(); };
  if (!rules.is_object() || rule("dynamic") == true || !is_number("num_bits") ||
      (rule("strategy") == "group" && !is_number("group_size")) ||
      (rule("type") == "float") != (layer.codes.dtype() == DType::float8_e4m3fn))
    return std::nullopt;
  GroupLayout layout{layer.codes.shape(), {}, rule("symmetric") != false, rules.value("num_bits", 8)};
  if (layer.is_in_words()) {
    if (layout.bits != 4 && layout.bits != 8) return std::nullopt;
    layout.shape.back() = checked_multiply<int64_t>(layout.shape.back(), 32 / layout.bits);
  }
  const Json& strategy = rule("strategy");
  const Json& sizes = rule("block_structure");
  if (strategy == "tensor") layout.block = layout.shape;
  if (strategy == "channel") layout.block = block_in(layout.shape, 1, 0);
  if (strategy == "group") layout.block = block_in(layout.shape, 1, to_integer(rule("group_size")));
  if (strategy == "block" && sizes.is_array())
    layout.block = block_in(layout.shape, to_integer(sizes.at(0)), to_integer(sizes.at(1)));
  const bool fits = !layout.block.empty() && fits_blocks(layer.scales.shape(), layout.shape, layout.block);
  return fits && (layout.is_symmetric || layer.zero_points != nullptr) ? std::optional(layout) : std::nullopt;
}

/// The shape that a packed layer records. Empty if it has none, or if this rank does not hold it.
std::vector<double> recorded_shape_of(const StoredLayer& layer) try {
  return layer.shape == nullptr ? std::vector<double>() : numbers_of(layer.shape->stored->tensor, 8);
} catch (const Error& error) {
  if (error.kind() != ErrorKind::refused) throw;
  return {};
}

/// Groups choose modules by class, which a checkpoint does not show. The shapes of a layer's tensors tell them apart.
std::optional<GroupLayout> layout_of(const Json& config, const StoredLayer& layer) {
  std::set<GroupLayout> fitting;
  for (const Json& group : member_or_null(config, "config_groups")) {
    if (member_or_null(group, "format") == "pack-quantized" && !layer.is_in_words()) continue;
    const auto layout = layout_by(member_or_null(group, "weights"), layer);
    // Packed layers have zero points only if they need them.
    if (layout && (!layer.is_in_words() || layout->is_symmetric == (layer.zero_points == nullptr)))
      fitting.insert(*layout);
  }
  // With one scale for a row, only the recorded shape shows a last word that is not full.
  if (fitting.size() > 1 ||
      (!fitting.empty() && layer.is_in_words() && fitting.begin()->block.back() == fitting.begin()->shape.back())) {
    const std::vector<double> recorded = recorded_shape_of(layer);
    std::erase_if(fitting, [&](const GroupLayout& layout) {
      return !recorded.empty() && !std::ranges::equal(recorded, layout.shape);
    });
  }
  return fitting.size() == 1 ? std::optional(*fitting.begin()) : std::nullopt;
}

void follow_layout(BlockScheme& scheme, const StoredLayer& layer, const GroupLayout& layout) {
  scheme.input = scheme.working = layer.scales.dtype();  // Scales have the dtype of the float model.
  if (!layout.is_symmetric) scheme.fixed_zero.reset();
}

std::optional<QuantizedWeight> weight_in_bytes(const StoredLayer& layer, const GroupLayout& layout) {
  const DType dtype = layer.codes.dtype();
  if (layout.bits != 8 || (dtype != DType::int8 && (dtype != DType::float8_e4m3fn || !layout.is_symmetric)) ||
      (layer.zero_points != nullptr && layer.zero_points->count() != layer.scales.count()))
    return std::nullopt;
  QuantizedWeight weight = block_weight(layer.name, "compressed-tensors", layer.codes, &layer.scales, layer.zero_points,
                                        layout.block, Recipe::compressed_tensors);
  follow_layout(block_scheme_of(weight), layer, layout);
  return weight;
}

std::optional<QuantizedWeight> weight_in_words(const StoredLayer& layer, const GroupLayout& layout) {
  const int64_t per_word = 32 / layout.bits;
  const int64_t group = layout.block.back();
  if (element_count(layout.block) != group || group % per_word != 0 || layout.shape.back() % group != 0)
    return std::nullopt;
  if (layer.zero_points != nullptr &&
      (layer.zero_points->dtype() != DType::int32 || layout.shape.size() != 2 ||
       layer.zero_points->shape() != BlockGrid::counts_of(layout.shape, {per_word, group})))
    return std::nullopt;
  if (layer.shape != nullptr && layer.shape->count() != std::ssize(layout.shape)) return std::nullopt;
  BlockScheme scheme = BlockScheme::of(layout.block, DType::int8, layer.scales.dtype(), Recipe::compressed_tensors);
  scheme.low = -static_cast<float>(1 << (layout.bits - 1));
  scheme.high = -scheme.low - 1;
  follow_layout(scheme, layer, layout);
  QuantizedWeight weight{
      .name = layer.name,
      .scheme = fmt::format("compressed-tensors packed int{} {}", layout.bits, block_text(layout.shape, layout.block)),
      .shape = layout.shape,
      .parts = {layer.codes.as(QuantizedPart::Role::codes), layer.scales.as(QuantizedPart::Role::scales)},
      .codec = std::make_shared<PackedIntegerCodec>(scheme, layout.bits),
      .recipe = std::string(name_of(Recipe::compressed_tensors))};
  if (layer.zero_points != nullptr) weight.parts.push_back(layer.zero_points->as(QuantizedPart::Role::zero_points));
  if (layer.shape != nullptr) weight.parts.push_back(layer.shape->as(QuantizedPart::Role::shape));
  return weight;
}

std::optional<QuantizedWeight> weight_of(const StoredModel& model, const StoredLayer& layer) {
  if (is_narrow(layer.scales.dtype())) {
    if (layer.zero_points != nullptr) return std::nullopt;
    return micro_weight(model, layer.name, layer.codes, layer.scales, model.find(layer.name + "_global_scale"),
                        Recipe::compressed_tensors);
  }
  if (!is_floating(layer.scales.dtype())) return std::nullopt;
  const auto layout = reading_json("the quantization_config", [&] { return layout_of(model.config(), layer); });
  if (!layout) return std::nullopt;
  return layer.is_in_words() ? weight_in_words(layer, *layout) : weight_in_bytes(layer, *layout);
}

}  // namespace

void find_compressed_tensors(const StoredModel& model, std::vector<QuantizedWeight>& found) {
  constexpr std::string_view kPacked = "_packed";
  // Under a transform, the codes are those of rotated weights.
  if (model.method() != "compressed-tensors" || !member_or_null(model.config(), "transform_config").empty()) return;
  for (const StoredModel::Item& codes : model.items()) {
    const bool is_packed = codes.name.ends_with(kPacked);
    const bool has_packed_dtype = codes.dtype() == DType::int32 || codes.dtype() == DType::uint8;
    if (!could_be_codes(codes.dtype()) || is_packed != has_packed_dtype || codes.shape().size() < 2 ||
        codes.count() == 0)
      continue;
    const std::string name = codes.name.substr(0, codes.name.size() - (is_packed ? kPacked.size() : 0));
    const StoredModel::Item* scales = model.find(name + "_scale");
    if (scales == nullptr || model.find(name + "_g_idx") != nullptr) continue;
    const StoredLayer layer{name, codes, *scales, model.find(name + "_zero_point"), model.find(name + "_shape")};
    if (std::optional<QuantizedWeight> weight = weight_of(model, layer))
      add_activation_scales(model, found.emplace_back(std::move(*weight)));
  }
}

}  // namespace pt2kit
