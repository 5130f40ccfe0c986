#include "lib/fill/fill_sources.h"

#include "formats/support/text.h"

namespace pt2kit {

FillSources::FillSources(const Matcher& matcher) : matcher_(matcher), target_(matcher.logical().target()) {
  for (size_t pass = 1; const MatchedSource* source : matcher.sources()) {
    for (const auto& [id, match] : source->matches) {
      const LatestMatch latest{pass, source, &match};
      if (match.quantized.empty()) latest_[id] = latest;
      if (match.quantized.empty() && !match.is_through_tie) own_[id] = latest;
      for (const QuantizedIndex::Entry* entry : match.quantized) {
        quantized_[entry->floats] = {entry, latest};
        encoded_parts_.insert(entry->parts.begin(), entry->parts.end());
      }
    }
    ++pass;
  }
}

const LatestMatch* FillSources::own(WeightId id) const {
  const auto found = own_.find(id);
  return found == own_.end() ? nullptr : &found->second;
}

const LatestMatch* FillSources::latest(const std::vector<WeightId>& names) const {
  const LatestMatch* best = nullptr;
  for (const WeightId id : names) {
    const auto found = latest_.find(id);
    if (found != latest_.end() && (best == nullptr || found->second.pass > best->pass)) best = &found->second;
  }
  return best;
}

TieGroups FillSources::tensors() const {
  const LogicalWeights& logical = matcher_.logical();
  const TieGroups& known = matcher_.ties().all;
  TieGroups tensors;
  std::map<WeightId, WeightId> first_stored;
  std::unordered_map<std::string, WeightId> first_given;
  for (const WeightId id : target_.tensor_ids(matcher_.models())) {
    // A tie to a quantized weight passes floats on, and shares no bytes.
    if (known.is_tied(id) && logical.quantized().named_by(id).empty())
      tensors.join(id, first_stored.emplace(known.first_of(id), id).first->second);
    // Two caches may well start from one tensor of zeros, and must not end up as one.
    const LatestMatch* given = own(id);
    if (given != nullptr && target_.at(id).is_missing() && logical.use_of(id) != Use::written &&
        !given->values().tensor.pieces.empty() && given->values().tensor.count() > 0)
      tensors.join(id, first_given.emplace(given->values().tensor.alias_key(), id).first->second);
  }
  return tensors;
}

// A checkpoint may store a tie under a name that the graph never reads, as T5's `shared`. If those values differ from
// the values of the name that the graph reads, the export may tie more than the checkpoint does. Nothing then says
// which values a missing name means.
void FillSources::check_traced_ties(Faults& faults) const {
  const LogicalWeights& logical = matcher_.logical();
  std::multimap<std::pair<std::string_view, Shape>, WeightId> idle;
  std::vector<std::pair<WeightId, WeightId>> borrowers;
  for (const WeightId id : target_.tensor_ids(matcher_.models())) {
    const Weight& weight = target_.at(id);
    if (!weight.is_missing() || weight.kind != WeightKind::parameter || logical.use_of(id) != Use::unread) continue;
    const auto lender = logical.traced_tie_of(id);
    if (!lender && own(id) != nullptr) idle.emplace(std::pair(leaf_name(weight.name), weight.meta.layout.shape), id);
    if (lender && own(*lender) != nullptr && own(id) == nullptr && !matcher_.ties().named.is_tied(id))
      borrowers.emplace_back(id, *lender);
  }
  for (const auto& [id, lender] : borrowers) {
    const Weight& weight = target_.at(id);
    for (auto [other, end] = idle.equal_range({leaf_name(weight.name), weight.meta.layout.shape}); other != end;
         ++other) {
      if (own(other->second)->values().tensor.has_values_of(own(lender)->values().tensor)) continue;
      faults.add("{}: the export ties it to {}, but the sources may mean {}, which has other values and is never read",
                 target_.label_of(id), target_.label_of(lender), target_.label_of(other->second));
      faults.advise("Export the model with the ties that its checkpoint has, as from_pretrained builds it.");
      break;
    }
  }
}

}  // namespace pt2kit
