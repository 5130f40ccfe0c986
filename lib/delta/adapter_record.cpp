#include "lib/delta/adapter_record.h"

#include <algorithm>

#include "formats/packed/chunk_codec.h"
#include "formats/support/text.h"
#include "lib/open/checkpoint_target.h"

namespace pt2kit {
namespace {

/// The prefix that the record puts before the hashes of one model's adapters.
std::string prefix_of(const Target& target, size_t model) {
  return target.models.size() > 1 && !target.models[model].is_main ? target.models[model].name + ":" : "";
}

std::string_view prefix_in(std::string_view hash) { return hash.substr(0, hash.rfind(':') + 1); }

uint64_t hash_of_values(const Tensor& values) {
  std::string hashes = shape_text(values.shape);
  for (const Range chunk : cut({0, values.count()}, kChunkElements))
    append(hashes, hash_of(as_bytes(values.read_string(chunk))));
  return hash_of(as_bytes(hashes));
}

/// One hash for each model that the adapter changes. A hash covers which values go into which weight, so it is the same
/// for a copy of the adapter under any path or file format.
std::vector<std::string> hashes_of(const Matcher& matcher, const MatchedSource& adapter) {
  const Target& target = matcher.logical().target();
  std::map<size_t, uint64_t> sums;
  for (const auto& [id, match] : adapter.matches) {
    std::string facts = target.at(id).name;
    for (const Tensor& tensor : tensors_of(*match.item, adapter.file)) append(facts, hash_of_values(tensor));
    sums[id.model] += hash_of(as_bytes(facts));
  }
  std::vector<std::string> hashes;
  for (const auto& [model, sum] : sums) hashes.push_back(fmt::format("{}{:016x}", prefix_of(target, model), sum));
  return hashes;
}

/// A LoRA lives only in a model's matrices.
bool is_matrix(const LogicalWeights& logical, WeightId id) {
  const Weight& weight = logical.target().at(id);
  const size_t rank = weight.meta.layout.shape.size();
  return (leaf_name(weight.name) == "weight" && rank > 1) || (weight.name.ends_with("_proj") && rank == 3) ||
         logical.quantized().holder_of(id) != nullptr;
}

/// The models that keep none of their matrices.
std::set<size_t> replaced_models(const Matcher& matcher, std::span<const MatchedSource* const> sources) {
  std::set<size_t> replaced(matcher.models().begin(), matcher.models().end());
  for (const WeightId id : matcher.left_out(sources, Matcher::Given::in_full)) {
    if (is_matrix(matcher.logical(), id)) replaced.erase(id.model);
  }
  return replaced;
}

/// The hashes of one model, with no prefix. A hash that names no model is the main model's, or in an archive any
/// model's.
std::set<std::string> hashes_for(const MergedAdapters& record, const Target& target, size_t model) {
  std::set<std::string> hashes;
  for (const std::string& hash : record.hashes) {
    const std::string_view prefix = prefix_in(hash);
    if ((prefix.empty() && !target.is_component(model)) || (target.models.size() == 1 && !target.is_checkpoint) ||
        prefix == prefix_of(target, model))
      hashes.insert(hash.substr(prefix.size()));
  }
  return hashes;
}

void set_hashes(MergedAdapters& record, const Target& target, size_t model, const std::set<std::string>& hashes) {
  const std::string prefix = prefix_of(target, model);
  std::erase_if(record.hashes,
                [&](const std::string& hash) { return target.models.size() == 1 || prefix_in(hash) == prefix; });
  record.changed_since &= !record.empty();
  for (const std::string& hash : hashes) record.hashes.push_back(prefix + hash);
}

/// Updates the record for a source that is no adapter. Such a source may bring a record of its own.
void follow_source(MergedAdapters& record, const Matcher& matcher, const MatchedSource& source) {
  const Target& target = matcher.logical().target();
  const MergedAdapters given = adapters_in(source.file.set);
  if (record.empty() && given.empty()) return;
  // A packed delta is a difference, which may leave the adapter where it is. Only its own record says otherwise.
  const bool has_own_record = source.file.metadata_value(kAdaptersKey) && !source.leaves_part_out;
  const std::set<size_t> replaced =
      source.file.packed ? std::set<size_t>() : replaced_models(matcher, std::array{&source});
  std::map<size_t, bool> gives_matrices;  // This has an entry for each model that takes a trained weight.
  for (const auto& [id, match] : source.matches) {
    if (matcher.logical().is_trained(id)) gives_matrices[id.model] |= is_matrix(matcher.logical(), id);
  }
  for (const auto& [model, has_matrices] : gives_matrices) {
    std::set<std::string> brought = hashes_for(given, target, model);
    std::set<std::string> kept = hashes_for(record, target, model);
    const bool is_replaced = source.file.packed ? has_own_record : replaced.contains(model);
    const bool is_mixed = !is_replaced && brought != kept;
    if (is_replaced) kept.clear();
    if (is_replaced || has_matrices) kept.merge(brought);
    set_hashes(record, target, model, kept);
    record.changed_since |= !kept.empty() && (is_mixed || given.changed_since);
  }
}

/// PEFT begins one factor of each pair as zeros, so an adapter that was never trained adds nothing.
bool adds_nothing(const MatchedSource& adapter) {
  const auto is_zeros = [](const Tensor& values) {
    return std::ranges::all_of(cut({0, values.count()}, kChunkElements), [&](Range chunk) {
      return values.read_string(chunk).find_first_not_of('\0') == std::string::npos;
    });
  };
  return std::ranges::all_of(adapter.matches, [&](const auto& entry) {
    const LoraPair* pair = entry.second.item->pair;
    return pair != nullptr && !pair->base && (is_zeros(pair->b) || is_zeros(pair->a));
  });
}

}  // namespace

bool is_merged_already(Plan& plan, const Matcher& matcher, const MatchedSource& source, Faults& faults) {
  const MergedAdapters& record = plan.provenance.adapters;
  if (!source.file.lora || record.empty() || source.matches.empty()) return false;
  const std::string& name = source.file.set.name;
  const std::vector<std::string> hashes = hashes_of(matcher, source);
  const auto is_recorded = [&](const std::string& hash) { return std::ranges::count(record.hashes, hash) > 0; };
  const auto has_other = [&](const std::string& hash) {
    return std::ranges::count(record.hashes, prefix_in(hash), prefix_in) > 0;
  };
  const std::string remedy =
      plan.is_named_by_caller
          ? "To switch adapters, add --revert VERSION for a version that has none. Or give the "
            "base model's whole weights as a first --delta."
          : "To switch adapters, give the base model's whole weights as a first delta, or an undo that leads back to "
            "them.";

  if (std::ranges::all_of(hashes, is_recorded) && !record.changed_since) {
    plan.report.notes.push_back(fmt::format("{} changes nothing: it is merged into these weights already", name));
    return true;
  }
  if (std::ranges::any_of(hashes, is_recorded)) {
    faults.add(
        {Check::repeated_adapter,
         fmt::format("{}: this adapter was merged before, and the weights have changed since, so it may be added twice",
                     name),
         remedy});
  } else if (std::ranges::any_of(hashes, has_other)) {
    faults.add(
        {Check::second_adapter,
         fmt::format("{}: another adapter is merged into these weights, and this one would be added on top", name),
         remedy});
  }
  return false;
}

void record_adapters(Plan& plan, const Matcher& matcher, std::span<const MatchedSource* const> sources) {
  MergedAdapters& record = plan.provenance.adapters;
  for (const MatchedSource* source : sources) {
    if (!source->file.lora) {
      follow_source(record, matcher, *source);
    } else if (!adds_nothing(*source)) {
      for (const std::string& hash : hashes_of(matcher, *source)) {
        if (std::ranges::count(record.hashes, hash) == 0) record.hashes.push_back(hash);
      }
    }
  }
  // Several sources with no record may replace a model between them.
  const auto has_record = [](const MatchedSource* source) {
    return source->file.metadata_value(kAdaptersKey).has_value();
  };
  if (sources.size() < 2 || record.empty() || std::ranges::any_of(sources, has_record)) return;
  for (const size_t model : replaced_models(matcher, sources))
    set_hashes(record, matcher.logical().target(), model, {});
}

}  // namespace pt2kit
