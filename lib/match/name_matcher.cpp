#include "lib/match/name_matcher.h"

#include <algorithm>

#include "formats/support/text.h"

namespace pt2kit {
namespace {

constexpr std::string_view kCompileWrapper = "_orig_mod.";
constexpr std::string_view kParallelWrapper = "module.";

size_t wrapper_length(std::string_view name) {
  return name.starts_with(kCompileWrapper)    ? kCompileWrapper.size()
         : name.starts_with(kParallelWrapper) ? kParallelWrapper.size()
                                              : 0;
}

}  // namespace

std::string without_wrappers(std::string name) {
  for (const std::string_view wrapper : {"_orig_mod.", "_checkpoint_wrapped_module.", "_fsdp_wrapped_module."}) {
    for (size_t at = 0; (at = name.find(wrapper, at)) != std::string::npos;) {
      if (at == 0 || name[at - 1] == '.') {
        name.erase(at, wrapper.size());
      } else {
        ++at;
      }
    }
  }
  while (name.starts_with(kParallelWrapper)) name.erase(0, kParallelWrapper.size());
  return name;
}

NameMatcher::NameMatcher(const QuantizedIndex& quantized, const std::vector<size_t>& models, const NameRules& rules)
    : holder_(quantized.target().name), rules_(rules), rename_(rules.rename, rules.rename_regex) {
  const Target& target = quantized.target();
  for (const Model& model : target.models) other_models_.insert(model.name);
  for (const size_t model : models) {
    other_models_.erase(target.models[model].name);
    clues_[target.models[model].name] = target.models[model].clues;
  }
  for (const Model& model : target.models) {
    if (!model.is_main || !other_models_.contains(model.name)) continue;
    for (const Weight& weight : model.weights) other_main_names_.insert(weight.name);
  }
  const auto add_weight = [&](WeightId id, const std::string& name) {
    const Model& model = target.models[id.model];
    add({id, model.name, name, target.at(id).meta.layout.shape, model.is_main});
  };
  for (const WeightId id : target.tensor_ids(models)) add_weight(id, target.at(id).name);
  for (const auto& [key, id] : quantized.new_names()) {
    if (std::ranges::count(models, id.model) > 0) add_weight(id, key.second);
  }
}

NameMatcher::NameMatcher(const TensorSet& set, const NameRules& rules)
    : holder_(set.name), rules_(rules), rename_(rules.rename, rules.rename_regex), clues_(set.clues) {
  for (size_t i = 0; i < set.tensors.size(); ++i) {
    const NamedTensor& item = set.tensors[i];
    add({{0, i}, item.model, item.bare_name(), item.tensor.shape, item.model.empty()});
  }
}

void NameMatcher::add(Known known) {
  const Known* kept = &known_.emplace_back(std::move(known));
  record_globs_matching(kept->model, kept->name);
  if (!kept->model.empty()) exact_[kept->label()].push_back(kept);
  for (auto* holders : {&exact_[kept->name], &unwrapped_[without_wrappers(kept->name)]}) {
    if (kept->is_main) std::erase_if(*holders, [](const Known* other) { return !other->is_main; });
    if (kept->is_main || holders->empty() || !holders->front()->is_main) holders->push_back(kept);
  }
}

void NameMatcher::record_globs_matching(std::string_view model, const std::string& name) const {
  for (const auto* globs : {&rules_.only, &rules_.exclude}) {
    for (const std::string& glob : *globs) {
      if (!matched_globs_.contains(glob) && matches_weight({glob}, model, name)) matched_globs_.insert(glob);
    }
  }
}

void NameMatcher::warn_of_idle_rules(std::vector<std::string>& warnings) const {
  std::vector<std::string> idle = rename_.idle_rules();
  for (const auto& [flag, globs] : {std::pair("--only ", &rules_.only), std::pair("--exclude ", &rules_.exclude)}) {
    for (const std::string& glob : *globs) {
      if (!matched_globs_.contains(glob)) idle.push_back(flag + glob);
    }
  }
  for (const std::string& rule : idle) warnings.push_back(rule + " matches no tensor");
}

bool NameMatcher::is_ambiguous(const std::string& name) const {
  const auto found = exact_.find(name);
  return found != exact_.end() && found->second.size() > 1;
}

WeightId NameMatcher::require(const std::string& name) const {
  if (!exact_.contains(name)) fail_not_found("{} has no tensor named {}", holder_, printable(name));
  if (is_ambiguous(name))
    fail_usage("several models hold {}; write MODEL:NAME, or choose one with --model", printable(name));
  return exact_.at(name).front()->id;
}

// A glob may speak of either side's name.
bool NameMatcher::is_selected(const std::string& given, const Known& known) const {
  const auto matches = [&](const std::vector<std::string>& globs) {
    return matches_any(globs, given) || matches_weight(globs, known.model, known.name);
  };
  return (rules_.only.empty() || matches(rules_.only)) && !matches(rules_.exclude);
}

size_t NameMatcher::count_known(const std::vector<NameMatch>& matches, size_t dropped) const {
  return static_cast<size_t>(std::ranges::count_if(
      matches, [&](const NameMatch& match) { return exact_.contains(match.name.substr(dropped)); }));
}

// A wrapper adds its prefix to every name. Judging names one by one would go wrong for a model that has a child of its
// own called "module".
std::string NameMatcher::drop_common_wrappers(std::vector<NameMatch>& matches) const {
  if (matches.empty()) return {};
  const std::string first = matches.front().name;
  size_t best_length = 0;
  size_t best_count = 0;
  for (size_t length = 0; const size_t more = wrapper_length(std::string_view(first).substr(length));) {
    if (length == 0) best_count = count_known(matches, 0);
    length += more;
    if (!std::ranges::all_of(
            matches, [&](const NameMatch& match) { return match.name.compare(0, length, first, 0, length) == 0; }))
      break;
    if (const size_t count = count_known(matches, length); count > best_count)
      std::tie(best_length, best_count) = std::pair(length, count);
  }
  for (NameMatch& match : matches) match.name.erase(0, best_length);
  return first.substr(0, best_length);
}

NameMatcher::Candidates NameMatcher::look_up(const std::string& name, const std::string& original) const {
  using enum Distance::Kind;
  if (const auto found = exact_.find(name); found != exact_.end()) return {found->second};
  // The rules serve all sources, and a source that needs no rule should not be broken by them.
  if (const auto found = exact_.find(original); found != exact_.end()) return {found->second, {rules_undone}};
  for (size_t length = 0; const size_t more = wrapper_length(std::string_view(name).substr(length));) {
    length += more;
    if (const auto found = exact_.find(name.substr(length)); found != exact_.end())
      return {found->second, {prefix_dropped, length}};
  }
  const auto found = unwrapped_.find(without_wrappers(name));
  return found == unwrapped_.end() ? Candidates{} : Candidates{found->second, {all_wrappers_dropped}};
}

bool NameMatcher::is_left_out(const std::string& given, const std::string& renamed) const {
  // With --model, what a source says of the archive's other models is no mistake.
  const size_t colon = renamed.find(':');
  return !is_selected(given, {{}, "", renamed}) || other_main_names_.contains(renamed) ||
         (colon != std::string::npos && other_models_.contains(renamed.substr(0, colon)));
}

const NameMatcher::Known* NameMatcher::choose(const std::string& given, const Candidates& candidates, NameMatch& match,
                                              Faults& faults) const {
  const auto& weights = candidates.weights;
  if (weights.empty()) {
    match.skipped = is_left_out(given, match.name);
    return nullptr;
  }
  if (std::ranges::none_of(weights, [&](const Known* known) { return is_selected(given, *known); })) {
    match.skipped = true;
    if (weights.size() == 1) match.skipped_id = weights[0]->id;
    return nullptr;
  }
  if (weights.size() == 1) return weights[0];
  const bool by_model = weights[0]->model != weights[1]->model;
  faults.add("{}: it could be {} or {}", given, by_model ? weights[0]->label() : weights[0]->name,
             by_model ? weights[1]->label() : weights[1]->name);
  if (by_model) faults.advise("Choose a model with --model, or write the name as MODEL:NAME.");
  match.skipped = true;
  return nullptr;
}

std::vector<NameMatch> NameMatcher::match(const std::vector<std::string>& names, Faults& faults,
                                          std::vector<std::string>& notes,
                                          std::span<const Known* const> converted) const {
  std::vector<NameMatch> matches;
  for (const std::string& name : names) matches.push_back({.name = rename_(name)});
  const std::string common = drop_common_wrappers(matches);
  if (!common.empty())
    notes.push_back(fmt::format("dropped the wrapper prefix {} from {}", common, counted(names.size(), "name")));

  std::map<WeightId, Claim> claims;
  for (size_t i = 0; i < names.size(); ++i) {
    record_globs_matching("", names[i]);
    record_globs_matching("", matches[i].name);
    const bool is_converted = i < converted.size() && converted[i] != nullptr;
    const Candidates candidates = is_converted ? Candidates{converted.subspan(i, 1)}
                                               : look_up(matches[i].name, common.empty() ? names[i] : matches[i].name);
    const Known* weight = choose(names[i], candidates, matches[i], faults);
    if (weight == nullptr) continue;
    Claim& claim = claims.try_emplace(weight->id, Claim{i, candidates.distance}).first->second;
    if (claim.name != i && claim.distance == candidates.distance) {
      faults.add("{}: both {} and {} would fill it", weight->name, names[claim.name], names[i]);
      faults.advise("--exclude NAME leaves one of them out.");
    }
    if (candidates.distance < claim.distance) claim = {i, candidates.distance};
  }

  size_t unwrapped = 0;
  for (const auto& [id, claim] : claims) {
    matches[claim.name].id = id;
    unwrapped += claim.distance.kind >= Distance::Kind::prefix_dropped ? 1 : 0;
  }
  if (unwrapped > 0)
    notes.push_back(
        fmt::format("dropped wrappers such as _orig_mod. and module. to match {}", counted(unwrapped, "name")));
  return matches;
}

std::vector<NameMatch> NameMatcher::match_quietly(const std::vector<std::string>& names) const {
  Faults ignored;
  std::vector<std::string> no_notes;
  return match(names, ignored, no_notes);
}

}  // namespace pt2kit
