#include "lib/plan/offers.h"

#include "formats/checkpoint/checkpoint.h"
#include "formats/checkpoint/xor_delta.h"
#include "lib/match/folding.h"
#include "lib/open/location.h"
#include "lib/open/source.h"
#include "lib/plan/quantizer.h"

namespace pt2kit {

Offers::Offers(Operation& operation, Plan& plan, const LogicalWeights& logical, const NameMatcher& matcher,
               const MaterializeOptions& options, Faults& faults)
    : plan_(plan), logical_(logical) {
  for (const auto& tie : options.names.ties) {
    const WeightId a = matcher.require(tie.first);
    const WeightId b = matcher.require(tie.second);
    logical.quantized().named_by(a).empty() && logical.quantized().named_by(b).empty()
        ? plain_ties_.ties.push_back(tie)
        : quantized_ties_.insert({{a, b}, {b, a}});
  }
  for (const Path& given : options.weights) {
    const Path path = locate(operation, given).path;
    if (is_lora(path, operation.inputs()))
      fail_usage("{} is a LoRA adapter, which 'pt2 apply-delta' merges", path.string());
    TensorSet source = open_source(operation, path, {}, options.names.key).set;
    if (is_packed_delta(source)) fail_usage("{} is a packed delta, which 'pt2 apply-delta' applies", source.name);
    if (is_xor_delta(source)) fail_usage("{} is an XOR delta, which 'pt2 apply-delta' applies", source.name);
    take(sources_.emplace_back(
             mapped_for(plan.source(), plan.models, std::move(source), options.names, operation.inputs())),
         matcher, faults);
  }
  if (!options.weights.empty() && offers_.empty())
    faults.add("no name in the sources matches a tensor of the {}", plan.source().noun());
  refuse_unmerged_lora(names_, faults);
  matcher.warn_of_idle_rules(plan.report.warnings);
}

void Offers::take(const TensorSet& source, const NameMatcher& matcher, Faults& faults) {
  std::ranges::copy(source.warnings, std::back_inserter(plan_.report.warnings));

  std::vector<std::string> names;
  for (const NamedTensor& item : source.tensors) names.push_back(item.name);
  const std::vector<NameMatch> matches = matcher.match(names, faults, plan_.report.notes);
  const std::set<WeightId> given = matched_ids(matches);
  std::vector<const NamedTensor*> taken;
  for (size_t i = 0; i < matches.size(); ++i) {
    if (matches[i].id) taken.push_back(&source.tensors[i]);
  }
  const ScaleFinder& scales = scales_.emplace_back(source, std::move(taken));
  const auto noted = source.metadata.find(kTakenFromVersionKey);
  const auto version = noted == source.metadata.end() ? std::nullopt : std::optional(noted->second);
  for (size_t i = 0; i < matches.size(); ++i) {
    const NamedTensor& item = source.tensors[i];
    if (item.unreadable == kNoValues || matches[i].skipped) continue;
    if (const auto& id = matches[i].id) {
      const Offer made{
          .source = sources_.size(), .file = source.name, .values = item, .scales = &scales, .version = version};
      offer(*id, made, given);
      for (auto [tie, end] = quantized_ties_.equal_range(*id); tie != end; ++tie) {
        if (!given.contains(tie->second)) offer(tie->second, made, given);
      }
      names_.settled.push_back(item.name);
    } else if (!item.implied && !item.is_accessory) {
      plan_.report.unused.push_back(item.name);
      names_.spare.push_back({item.name, item.tensor.shape, item.tensor.dtype});
      if (!plan_.source().has_compiled_code(plan_.models)) continue;
      faults.add("{}: the compiled package has no such weight", item.name);
      faults.advise(std::string(kInlinedAdvice));
    }
  }
}

void Offers::offer(WeightId id, const Offer& offer, const std::set<WeightId>& given) {
  const auto takers = quantized_takers(logical_, id, Form::whole, offer.values.tensor.dtype, given);
  if (takers.empty()) offers_[id] = offer;
  for (const QuantizedIndex::Entry* entry : takers) {
    quantized_[entry->floats] = {entry, offer};
    // Bytes that a source has for a part still count: they may be the other tables of its buffer.
    for (const WeightId part : entry->parts) {
      if (const auto [own, is_new] = offers_.emplace(part, offer); is_new) own->second.part = part;
    }
  }
}

const Offer* Offers::named(WeightId id) const {
  const auto found = offers_.find(id);
  return found == offers_.end() ? nullptr : &found->second;
}

std::optional<Offer> Offers::best_for(const std::vector<WeightId>& names) const {
  const Offer* best = nullptr;
  for (const WeightId id : names) {
    if (const Offer* offer = named(id); offer != nullptr && (best == nullptr || offer->source > best->source))
      best = offer;
  }
  if (best != nullptr) return *best;
  const Target& target = plan_.source();
  for (const WeightId id : names) {
    const Weight& weight = target.at(id);
    if (!weight.homes.empty())
      return Offer{.file = target.name, .values = {weight.name, target.values_of(weight.homes[0])}};
  }
  return std::nullopt;
}

}  // namespace pt2kit
