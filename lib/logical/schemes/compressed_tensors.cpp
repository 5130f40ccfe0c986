#include <algorithm>
#include "formats/io/json.h"
#include "formats/support/fail.h"
#include "formats/support/text.h"
#include "lib/logical/scales.h"
#include "lib/logical/schemes/stored_model.h"

namespace pt2kit {
namespace {

struct GroupLayout {
  Shape block;
  bool is_symmetric = true;
  int bits = 8;
  auto operator<=>(const GroupLayout&) const = default;
};

/// The layout that the `weights` of one of the `config_groups` would give these codes.
std::optional<GroupLayout> layout_by(const Json& rules, const StoredModel::Item& codes) {
  const auto rule = [&](std::string_view key) -> const Json& { return member_or_null(rules, key); };
  if (!rules.is_object() || rule("dynamic") == true ||
      codes.dtype() != (rule("type") == "float" ? DType::float8_e4m3fn : DType::int8))
    return std::nullopt;
  GroupLayout layout{.block = {}, .is_symmetric = rule("symmetric") != false, .bits = rules.value("num_bits", 8)};
  const Json& strategy = rule("strategy");
  const Json& sizes = rule("block_structure");
  if (strategy == "tensor") layout.block = codes.shape();
  if (strategy == "channel") layout.block = block_in(codes.shape(), 1, 0);
  if (strategy == "group") layout.block = block_in(codes.shape(), 1, to_integer(rule("group_size")));
  if (strategy == "block" && sizes.is_array())
    layout.block = block_in(codes.shape(), to_integer(sizes.at(0)), to_integer(sizes.at(1)));
  return layout.block.empty() ? std::nullopt : std::optional(layout);
}

/// Groups choose modules by class, which a checkpoint does not show. The shape of the scales tells them apart.
std::optional<GroupLayout> layout_of(const Json& config, const StoredModel::Item& codes,
                                     const StoredModel::Item& scales) {
  std::set<GroupLayout> fitting;
  for (const Json& group : member_or_null(config, "config_groups")) {
    const auto layout = layout_by(member_or_null(group, "weights"), codes);
    if (layout && fits_blocks(scales.shape(), codes.shape(), layout->block)) fitting.insert(*layout);
  }
  return fitting.size() == 1 && fitting.begin()->bits == 8 ? std::optional(*fitting.begin()) : std::nullopt;
}

}  // namespace

void find_compressed_tensors(const StoredModel& model, std::vector<QuantizedWeight>& found) {
  // Under a transform, the codes are those of rotated weights.
  if (model.method() != "compressed-tensors" || !member_or_null(model.config(), "transform_config").empty()) return;
  for (const StoredModel::Item& codes : model.items()) {
    if (!is_narrow(codes.dtype()) || codes.shape().size() < 2 || codes.count() == 0) continue;
    const StoredModel::Item* scales = model.find(codes.name + "_scale");
    const StoredModel::Item* zeros = model.find(codes.name + "_zero_point");
    if (scales == nullptr || !is_floating(scales->dtype()) || is_narrow(scales->dtype()) ||
        model.find(codes.name + "_g_idx") != nullptr)
      continue;
    const auto layout =
        reading_json("the quantization_config", [&] { return layout_of(model.config(), codes, *scales); });
    if (!layout || (zeros == nullptr ? !layout->is_symmetric : zeros->count() != scales->count())) continue;
    if (!layout->is_symmetric && is_floating(codes.dtype())) continue;
    QuantizedWeight& weight = found.emplace_back(block_weight(codes.name, "compressed-tensors", codes, scales, zeros,
                                                              layout->block, Recipe::compressed_tensors));
    auto& scheme = block_scheme_of(weight);
    scheme.input = scheme.working = scales->dtype();  // Scales have the dtype of the float model.
    if (!layout->is_symmetric) scheme.fixed_zero.reset();
    add_activation_scales(model, weight);
  }
}

}  // namespace pt2kit
