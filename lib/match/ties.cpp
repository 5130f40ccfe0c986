#include "lib/match/ties.h"

#include <algorithm>

#include "formats/checkpoint/model_config.h"
#include "formats/support/text.h"
#include "formats/transformers/model_class.h"

namespace pt2kit {
namespace {

void join_shared_elements(const Target& target, const std::vector<size_t>& models, TieGroups& ties) {
  std::multimap<std::pair<size_t, int64_t>, WeightId> by_start;
  for (const WeightId id : target.tensor_ids(models)) {
    const Weight& weight = target.at(id);
    if (weight.views.empty() || weight.byte_count() == 0) continue;
    const std::pair start(weight.views[0].storage, weight.views[0].layout.offset);
    const auto [first, end] = by_start.equal_range(start);
    const auto same =
        std::find_if(first, end, [&](const auto& other) { return share_elements(target, id, other.second); });
    if (same == end) {
      by_start.emplace(start, id);
    } else {
      ties.join(id, same->second);
    }
  }
}

/// An export on the meta device loses shared storage, so only placeholders need the graph's word.
void join_traced_ties(const LogicalWeights& logical, const std::vector<size_t>& models, TieGroups& ties) {
  const Target& target = logical.target();
  for (const WeightId id : target.tensor_ids(models)) {
    const auto other = target.at(id).is_missing() ? logical.traced_tie_of(id) : std::nullopt;
    if (other && target.at(*other).is_missing()) ties.join(id, *other);
  }
}

/// A vision-language model's config nests the settings of its language model.
const Json& text_setting_of(const Json& config, std::string_view key) {
  const Json& nested = member_or_null(config, "text_config");
  return member_or_null(nested.is_object() ? nested : config, key);
}

const Json& tie_setting_of(const Json& config) {
  constexpr std::string_view kKey = "tie_word_embeddings";
  return config.contains(kKey) ? member_or_null(config, kKey) : text_setting_of(config, kKey);
}

/// A transformers config does not name the tied tensors, but they have a row for each token, and usual names.
std::optional<TiedHead> find_tied_head(const LogicalWeights& logical, size_t model, const Json& config) {
  const Target& target = logical.target();
  const bool has_head =
      matches_any({"*LM*", "*Generation*", "*PreTraining*"}, dump_json(member_or_null(config, "architectures")));
  if (!has_head || tie_setting_of(config) == false) return std::nullopt;

  std::vector<WeightId> embeddings;
  std::vector<WeightId> heads;
  for (const WeightId id : logical.quantized().named_ids({model})) {
    const auto* holder = logical.quantized().holder_of(id);
    // The codes of a quantized head may have the head's own name.
    if (holder != nullptr && (holder->weight->name != target.at(id).name || !is_named_as_head(holder->weight->name)))
      continue;
    const Shape& shape = holder != nullptr ? holder->weight->shape : target.at(id).meta.layout.shape;
    if (shape.size() == 2 && text_setting_of(config, "vocab_size") == shape[0])
      (is_named_as_head(target.at(id).name) ? heads : embeddings).push_back(id);
  }
  if (embeddings.size() > 1)
    std::erase_if(embeddings,
                  [&](WeightId id) { return !matches_any({"*emb*", "*wte*", "*shared*"}, target.at(id).name); });
  if (embeddings.size() != 1 || heads.size() > 1) return std::nullopt;
  return TiedHead{embeddings[0], heads.empty() ? std::nullopt : std::optional(heads[0])};
}

void add_declared_ties(const Target& target, size_t model, const Json& config, const NameMatcher& names, Ties& ties) {
  const ModelClass model_class(config);
  for (const std::vector<std::string>& tied : model_class.ties()) {
    std::vector<WeightId> stored;
    for (const std::string& name : tied) {
      const std::string label = target.models[model].name + ":" + name;
      const bool is_untied = is_named_as_head(name) && tie_setting_of(config) == false;
      if (!is_untied && names.knows(label)) stored.push_back(names.require(label));
    }
    if (stored.size() > 1) ties.declared.push_back(std::move(stored));
  }
}

}  // namespace

Ties find_ties(const LogicalWeights& logical, const std::vector<size_t>& models, const NameMatcher& names,
               const NameRules& rules) {
  const Target& target = logical.target();
  Ties ties;
  for (const size_t model : target.is_checkpoint ? models : std::vector<size_t>()) {
    const Json config = model_config_of(target.models[model].clues);
    if (!ties.configured) ties.configured = find_tied_head(logical, model, config);
    add_declared_ties(target, model, config, names, ties);
  }
  for (const auto& [name, other] : rules.ties) {
    const WeightId first = names.require(name);
    const WeightId second = names.require(other);
    ties.named.join(first, second);
    ties.all.join(first, second);
  }
  join_shared_elements(target, models, ties.all);
  join_traced_ties(logical, models, ties.all);
  return ties;
}

std::optional<TiedHead> find_stated_tie(const LogicalWeights& logical, const std::vector<size_t>& models,
                                        const TensorSet& source) {
  const auto clues = source.clues.find("");
  const bool has_one_meaning = models.size() == 1 || logical.target().models[models[0]].is_main;
  if (!source.is_folder || clues == source.clues.end() || !has_one_meaning) return std::nullopt;
  const Json config = model_config_of(clues->second);
  return tie_setting_of(config) == true ? find_tied_head(logical, models[0], config) : std::nullopt;
}

bool share_elements(const Target& target, WeightId a, WeightId b) {
  const std::vector<StorageView>& views = target.at(a).views;
  const std::vector<StorageView>& others = target.at(b).views;
  return !views.empty() && !others.empty() && views[0].storage == others[0].storage &&
         views[0].dtype == others[0].dtype && views[0].layout.same_view(others[0].layout);
}

bool is_named_as_head(const std::string& name) {
  return matches_any({"*head.*", "*embed_out.*", "*decoder.weight", "*proj_out.*"}, name);
}

TieGroups::Group TieGroups::ensure_group(WeightId id) {
  Group& group = groups_[id];
  if (!group) group = std::make_shared<std::set<WeightId>>(std::set{id});
  return group;
}

void TieGroups::join(WeightId a, WeightId b) {
  if (a == b) return;
  Group larger = ensure_group(a);
  Group smaller = ensure_group(b);
  if (larger == smaller) return;
  if (larger->size() < smaller->size()) std::swap(larger, smaller);
  for (const WeightId id : *smaller) groups_[id] = larger;
  larger->merge(*smaller);
}

std::vector<WeightId> TieGroups::group_of(WeightId id) const {
  if (!is_tied(id)) return {id};
  return {groups_.at(id)->begin(), groups_.at(id)->end()};
}

void refuse_named_ties(const NameRules& rules) {
  if (!rules.ties.empty()) fail_usage("a tie is known from the files here, and cannot be given");
}

}  // namespace pt2kit
