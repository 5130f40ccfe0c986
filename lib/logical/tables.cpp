#include "lib/logical/tables.h"

#include <algorithm>

namespace pt2kit {
namespace {

Scheme scheme_read_by(const Node& node, const Argument& argument) {
  if (node.target.starts_with("fbgemm.") && argument.name.ends_with("_weights") && argument.name != "indice_weights")
    return Scheme::table_batched;
  if (!node.target.starts_with("quantized.") || &argument != node.inputs.data()) return Scheme::plain;
  if (node.target.find("embedding_bag_byte_") != std::string_view::npos) return Scheme::rowwise_8_bit;
  return node.target.find("embedding_bag_4bit_") != std::string_view::npos ? Scheme::rowwise_4_bit : Scheme::plain;
}

}  // namespace

std::unordered_map<std::string_view, Scheme> find_quantized_tables(const Model& model) {
  std::unordered_map<std::string_view, Scheme> tables;
  if (!model.program) return tables;
  const Program& program = *model.program;
  if (std::ranges::none_of(model.weights, [](const Weight& weight) { return weight.meta.dtype == DType::uint8; }))
    return tables;
  for (const Scheme kind : {Scheme::rowwise_8_bit, Scheme::rowwise_4_bit, Scheme::table_batched}) {
    const auto reads_as_kind = [&](const Node& node, const Argument& argument) {
      return scheme_read_by(node, argument) == kind;
    };
    for (const std::string_view name : weights_feeding(program, reads_as_kind)) {
      if (program.meta_of(program.weights.at(name).value).dtype == DType::uint8) tables.emplace(name, kind);
    }
  }
  return tables;
}

}  // namespace pt2kit
