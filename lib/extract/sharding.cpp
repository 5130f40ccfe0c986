#include "lib/extract/sharding.h"

#include "formats/checkpoint/checkpoint.h"
#include "formats/packed/chunk_codec.h"
#include "formats/pt2/provenance.h"
#include "formats/support/fail.h"
#include "formats/support/text.h"

namespace pt2kit {
namespace {

/// The embedding tables, as pairs of a model and a weight.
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

std::string source_fingerprint(const Source& source, const std::set<std::string>& tables, const Shard& shard) {
  constexpr int64_t kSamples = 64;
  constexpr int64_t kSampleElements = 256;
  const bool has_crcs = source.archive && source.archive->container.zip;
  std::string facts = fmt::format("{} {}", shard.count, has_crcs ? digest_of(source.archive->container).text() : "");
  if (source.archive) facts += source.archive->provenance.version.value_or("");
  if (source.set.metadata.contains(kVersionKey)) facts += source.set.metadata.at(kVersionKey);
  uint64_t fingerprint = hash_of(as_bytes(facts));
  for (const NamedTensor& item : source.set.tensors) {
    if (has_crcs || !tables.contains(item.name) || !item.unreadable.empty() || item.tensor.count() == 0) continue;
    std::string sample = item.name;
    for (const Range part :
         cut({0, item.tensor.count()}, std::max(divide_up(item.tensor.count(), kSamples), kSampleElements))) {
      sample += item.tensor.read_string({part.first, std::min(part.count, kSampleElements)});
    }
    fingerprint += hash_of(as_bytes(sample));
  }
  return fmt::format("{:016x}", fingerprint);
}

}  // namespace pt2kit
