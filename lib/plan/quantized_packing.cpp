#include "lib/plan/quantized_packing.h"

#include "formats/tensor/computed.h"

namespace pt2kit {
namespace {

Tensor reshaped(const Tensor& values, const Shape& shape) {
  if (values.shape == shape) return values;
  return computed_tensor(values.pieces.at(0).bytes->name(), values.dtype, shape,
                         [values](Range range, std::byte* out) { values.read(range, out); });
}

/// The floats that PT2E left behind.
Tensor floats_of(const QuantizedWeight& weight, const NamedTensor& side) {
  const QuantizedWeight* alike = same_layout_source(weight, side);
  const QuantizedPart* kept = alike != nullptr ? alike->part(QuantizedPart::Role::floats) : nullptr;
  return kept != nullptr && !kept->values.pieces.empty() ? kept->values : side.tensor;
}

bool has_scale(const Codes& codes, const GraphScale& scale) {
  return codes.scales && codes.zero_points && numbers_of(*codes.scales)[0] == scale.scale &&
         numbers_of(*codes.zero_points)[0] == static_cast<double>(scale.zero_point);
}

}  // namespace

Codes QuantizedPacker::encode_side(Quantization& quantization, const NamedTensor& side,
                                   std::optional<Unquantized::Previous> previous) const {
  if (const QuantizedWeight* alike = same_layout_source(*quantization.weight, side)) return alike->stored_codes();
  return encode(quantization, recipe_, side.tensor, side.tensor.dtype, std::move(previous));
}

void QuantizedPacker::add(const Entry& entry, const TensorPair& pair) {
  const QuantizedWeight& weight = *entry.weight;
  if (!added_.insert(&entry).second) return;
  for (const auto& [rules, side] : {std::pair(&old_rules_, pair.old_side), std::pair(&new_rules_, pair.new_side)}) {
    if (same_layout_source(weight, *side) == nullptr) check_takes_floats(weight);
    if (!is_floating(side->tensor.dtype))
      refuse("it is {}, which takes floats and not {}", weight.scheme, side->dtype_name());
    rules->reader_for(entry.floats, *side, weight.shape);
  }
  const auto count = static_cast<uint64_t>(element_count(weight.shape));
  if (count == 0) return;
  Packing::Quantized sides{
      {.weight = entry.weight}, {.weight = entry.weight, .elements = count}, pair.new_side->tensor.dtype};
  const Codes before = encode_side(sides.before, *pair.old_side, {});
  const Codes after =
      encode_side(sides.after, *pair.new_side,
                  pair.old_side->quantized ? std::nullopt
                                           : std::optional(Unquantized::Previous{pair.old_side->tensor, before.codes}));
  if (weight.graph_scale && !(has_scale(before, *weight.graph_scale) && has_scale(after, *weight.graph_scale)))
    refuse("{}", kScaleInGraph);
  packing_.quantized.push_back(std::move(sides));
  for (size_t i = 0; i < weight.parts.size(); ++i) {
    const QuantizedPart& part = weight.parts[i];
    if (part.role == QuantizedPart::Role::floats) {
      add_part(entry.parts[i], floats_of(weight, *pair.old_side), floats_of(weight, *pair.new_side));
    } else if (part.window) {
      if (part.values.pieces.empty())
        refuse("{} is a placeholder, so the bytes between its tables are not known", part.name);
      tables_[entry.parts[i]].push_back({part.window->offset, before.codes, after.codes});
    } else {
      add_part(entry.parts[i], values_for(part, before), values_for(part, after));
    }
  }
}

void QuantizedPacker::add_part(WeightId id, const Tensor& before, const Tensor& after) {
  const Weight& part = target_.at(id);
  const Shape& shape = part.meta.layout.shape;
  if (parts_.insert(id).second)
    packing_.add(target_.label_of(id),
                 {{reshaped(before, shape), part.meta.dtype}, {reshaped(after, shape), part.meta.dtype}});
}

void QuantizedPacker::finish() {
  for (const auto& [id, tables] : tables_) {
    const Tensor present = target_.values_of(target_.at(id).homes[0]);
    const auto overlaid = [&](Tensor Table::* side) {
      return computed_tensor(
          target_.name, DType::uint8, present.shape, [present, tables, side](Range range, std::byte* out) {
            present.read(range, out);
            for (const Table& table : tables) {
              const Range part = intersect(range, {table.offset, (table.*side).count()});
              if (part.count > 0)
                (table.*side).read({part.first - table.offset, part.count}, out + (part.first - range.first));
            }
          });
    };
    add_part(id, overlaid(&Table::before), overlaid(&Table::after));
  }
}

}  // namespace pt2kit
