#include "lib/plan/sharding.h"

#include "formats/support/fail.h"
#include "formats/support/text.h"

namespace pt2kit {
namespace {

/// Pairs of a model and a weight.
std::set<std::pair<std::string_view, std::string_view>> embedding_tables(const Target& target) {
  const auto is_table = [](const Node& node, const Argument& argument) {
    return &argument == node.inputs.data() &&
           matches_any({"aten.*embedding*", "quantized.embedding*"}, std::string(node.target));
  };
  std::set<std::pair<std::string_view, std::string_view>> tables;
  for (const Model& model : target.models) {
    if (!model.program) continue;
    for (const std::string_view name : weights_feeding(*model.program, is_table)) tables.emplace(model.name, name);
  }
  return tables;
}

}  // namespace

bool asks_for_shard(const Shard& shard) {
  if (shard.count == 0 && !shard.tables.empty()) fail_usage("--shard-tables needs --shard RANK/COUNT");
  return shard.count != 0;
}

Range shard_rows(const Shard& shard, int64_t rows) {
  const int64_t block = divide_up(rows, shard.count);
  const int64_t first = std::min(block * shard.rank, rows);
  return {first, std::min(block, rows - first)};
}

std::set<std::string> choose_tables(const Shard& shard, const TensorSet& set, const Target* target) {
  if (shard.rank < 0 || shard.rank >= shard.count)
    fail_usage("rank {} is not among {} ranks, which count from 0", shard.rank, shard.count);
  const auto looked_up =
      shard.tables.empty() && target != nullptr ? embedding_tables(*target) : decltype(embedding_tables(*target))();
  std::set<std::string> chosen_values;
  std::set<std::string> names;
  for (const NamedTensor& item : set.tensors) {
    const std::string name = item.bare_name();
    if (item.tensor.shape.empty() ||
        !(looked_up.contains({item.model, name}) || matches_weight(shard.tables, item.model, name)))
      continue;
    names.insert(item.name);
    if (!item.tensor.pieces.empty()) chosen_values.insert(item.tensor.alias_key());
  }
  for (const NamedTensor& item : set.tensors) {
    if (chosen_values.contains(item.tensor.alias_key())) names.insert(item.name);
  }
  if (names.empty()) refuse("{} has no table to shard; name the tables with --shard-tables GLOB", set.name);
  return names;
}

}  // namespace pt2kit
