#include "lib/edit/target_rules.h"

#include "formats/numeric/cast.h"
#include "formats/support/fail.h"
#include "formats/support/text.h"

namespace pt2kit {
namespace {

TableKind table_kind(const Node& node, const Argument& argument) {
  if (node.target.starts_with("fbgemm.") && argument.name.ends_with("_weights") && argument.name != "indice_weights")
    return TableKind::table_batched;
  if (!node.target.starts_with("quantized.") || &argument != node.inputs.data()) return TableKind::plain;
  if (node.target.find("embedding_bag_byte_") != std::string_view::npos) return TableKind::rowwise_8_bit;
  return node.target.find("embedding_bag_4bit_") != std::string_view::npos ? TableKind::rowwise_4_bit
                                                                           : TableKind::plain;
}

}  // namespace

std::unordered_map<std::string_view, TableKind> find_quantized_tables(const Model& model) {
  std::unordered_map<std::string_view, TableKind> tables;
  if (!model.program) return tables;
  const Program& program = *model.program;
  if (std::ranges::none_of(model.weights, [](const Weight& weight) { return weight.meta.dtype == DType::uint8; }))
    return tables;
  for (const TableKind kind : {TableKind::rowwise_8_bit, TableKind::rowwise_4_bit, TableKind::table_batched}) {
    const auto reads_as_kind = [&](const Node& node, const Argument& argument) {
      return table_kind(node, argument) == kind;
    };
    for (const std::string_view name : weights_feeding(program, reads_as_kind)) {
      if (program.meta_of(program.weights.at(name).value).dtype == DType::uint8) tables.emplace(name, kind);
    }
  }
  return tables;
}

void check_cast(DType from, DType to, const std::string& scale, std::string_view remedy) {
  if (!can_cast(from, to)) refuse("expected {}, found {}; complex values are never cast", name_of(to), name_of(from));
  if (!scale.empty() && cast_needs_scale(from, to))
    refuse("casting {} to {} would ignore its scale {}{}", name_of(from), name_of(to), scale, remedy);
}

TargetRules::TargetRules(const Target& target) : target_(target) {
  std::vector<ModelFacts> models;
  for (const Model& model : target.models) {
    ModelFacts& facts = models.emplace_back(
        ModelFacts{{model.unmatched_xl.begin(), model.unmatched_xl.end()}, find_quantized_tables(model)});
    for (const Weight& weight : model.weights) facts.names.insert(weight.name);
  }
  models_ = std::make_shared<const std::vector<ModelFacts>>(std::move(models));
}

TargetRules TargetRules::for_source(const TensorSet& source) const {
  TargetRules rules = *this;
  rules.source_names_ = names_in(source);
  return rules;
}

void TargetRules::check_changeable(WeightId id) const {
  const Weight& weight = target_.at(id);
  if (!weight.meta.opaque.empty()) refuse("it is {}, so its values cannot be replaced", weight.meta.opaque);
  if (weight.takers != Weight::Takers::graph_only) return;
  refuse(
      "the compiled code does not take it as a weight, and would keep its old values: it was inlined, folded or "
      "frozen. "
      "Compile with always_keep_tensor_constants=True and freezing off, or leave it out with --exclude");
}

void TargetRules::check_cast_to(WeightId id, DType from, const std::string& scale_in_source) const {
  const Weight& weight = target_.at(id);
  const DType to = weight.meta.dtype;
  if (!cast_needs_scale(from, to)) return check_cast(from, to, {});
  const bool is_in_source = !scale_in_source.empty();
  check_cast(
      from, to, is_in_source ? scale_in_source : find_scale(weight.name, (*models_)[id.model].names),
      fmt::format(" in the {}; give it values that are already {}", is_in_source ? "source" : "archive", name_of(to)));
}

TableKind TargetRules::table_kind_of(WeightId id) const {
  const auto& tables = (*models_)[id.model].tables;
  const auto table = tables.find(target_.at(id).name);
  return table == tables.end() ? TableKind::plain : table->second;
}

ValueReader TargetRules::reader_for_change(WeightId id, const std::string& name, const NamedTensor& values,
                                           const Shape& shape) const {
  check_changeable(id);
  return reader_for(id, name, values, shape);
}

ValueReader TargetRules::reader_for(WeightId id, const std::string& name, const NamedTensor& values,
                                    const Shape& shape) const {
  const Weight& weight = target_.at(id);
  if (!values.unreadable.empty()) refuse("its source {} is {}", values.name, values.unreadable);
  const Tensor& source = values.tensor;
  ValueReader reader{source, weight.meta.dtype};
  const TableKind table = table_kind_of(id);
  if (table != TableKind::plain && is_floating(source.dtype)) {
    if (table == TableKind::table_batched) {
      refuse(
          "it is an FBGEMM table-batched buffer, which takes no float rows; give it uint8 values that FBGEMM packed");
    }
    reader.quantized_bits = table == TableKind::rowwise_8_bit ? 8 : 4;
    if (source.shape.size() != 2 || source.shape[1] == 0 || (reader.quantized_bits == 4 && source.shape[1] % 2 != 0) ||
        shape.size() != 2) {
      refuse("it is a row-wise quantized table, which takes whole rows of floats, not shape {}",
             shape_text(source.shape));
    }
  } else {
    check_cast_to(id, source.dtype, values.scale.empty() ? find_scale(name, source_names_) : values.scale);
  }
  if (reader.shape() != shape) {
    refuse("expected shape {}, found {}{}", shape_text(shape), shape_text(source.shape),
           reader.quantized_bits != 0 ? fmt::format(", which is {} once quantized", shape_text(reader.shape())) : "");
  }
  return reader;
}

}  // namespace pt2kit
