#include "lib/plan/adapter_record.h"

#include <algorithm>

#include "formats/packed/chunk_codec.h"
#include "formats/support/text.h"

namespace pt2kit {
namespace {

/// What the record puts before the hashes of one model's adapters.
std::string prefix_of(const Target& target, size_t model) {
  return target.models.size() > 1 ? target.models[model].name + ":" : "";
}

std::string_view prefix_in(std::string_view hash) { return hash.substr(0, hash.rfind(':') + 1); }

uint64_t hash_of_values(const Tensor& values) {
  std::string hashes = shape_text(values.shape);
  for (const Range chunk : cut({0, values.count()}, kChunkElements))
    append(hashes, hash_of(as_bytes(values.read_string(chunk))));
  return hash_of(as_bytes(hashes));
}

/// One hash for each model that the adapter changes. It covers what goes into which weight, so it is the same for a
/// copy of the adapter under any path or file format.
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

/// Takes out the adapters of each model that keeps none of its matrices. A LoRA lives only in those.
void forget_replaced(MergedAdapters& record, const Matcher& matcher, std::span<const MatchedSource* const> sources) {
  const Target& target = matcher.logical().target();
  std::set<size_t> replaced(matcher.models().begin(), matcher.models().end());
  for (const WeightId id : matcher.left_out(sources, Matcher::Given::in_full)) {
    const bool is_matrix = leaf_name(target.at(id).name) == "weight" && target.at(id).meta.layout.shape.size() > 1;
    if (is_matrix || matcher.logical().quantized().holder_of(id) != nullptr) replaced.erase(id.model);
  }
  for (const size_t model : replaced)
    std::erase_if(record.hashes, [&](const std::string& hash) { return prefix_in(hash) == prefix_of(target, model); });
}

}  // namespace

bool is_merged_already(Plan& plan, const Matcher& matcher, const MatchedSource& source, Faults& faults) {
  const MergedAdapters& record = plan.notes.adapters;
  if (!source.file.lora || record.empty() || source.matches.empty()) return false;
  const std::string& name = source.file.set.name;
  const std::vector<std::string> hashes = hashes_of(matcher, source);
  const auto is_recorded = [&](const std::string& hash) { return std::ranges::count(record.hashes, hash) > 0; };
  const auto has_other = [&](const std::string& hash) {
    return std::ranges::count(record.hashes, prefix_in(hash), prefix_in) > 0;
  };
  const std::string remedy =
      plan.is_named_by_caller ? "To switch adapters, publish the new one with --revert BASE, the version that has none."
                              : "To switch adapters, apply the undo of the last one or the whole base weights first.";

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
  MergedAdapters& record = plan.notes.adapters;
  if (sources.empty()) return;
  const MatchedSource& last = *sources.back();
  if (const auto given = last.file.note(kAdaptersKey)) {
    // An undo says what its result holds. If only part of it is applied, the weights may hold either side's adapters.
    const MergedAdapters result =
        reading_json(last.file.set.name, [&] { return MergedAdapters::from(parse_json(*given, kAdaptersKey)); });
    if (!last.leaves_part_out) {
      record = result;
      return;
    }
    std::ranges::copy(result.hashes, std::back_inserter(record.hashes));
  } else if (last.file.lora) {
    for (const std::string& hash : hashes_of(matcher, last)) {
      if (std::ranges::count(record.hashes, hash) == 0) record.hashes.push_back(hash);
    }
    return;
  } else if (!record.empty() && !last.file.packed) {
    // A packed delta lists every weight too, but it is a difference, which may leave the adapter where it is.
    forget_replaced(record, matcher, sources);
  }
  record.changed_since = !record.empty();
}

}  // namespace pt2kit
