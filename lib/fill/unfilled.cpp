#include "lib/fill/unfilled.h"

#include "formats/support/text.h"

namespace pt2kit {
namespace {

size_t shared_parts(std::string_view a, std::string_view b) {
  const auto first = split(a, '.');
  const auto second = split(b, '.');
  return static_cast<size_t>(std::ranges::mismatch(first, second).in1 - first.begin());
}

/// A parameter that has values and looks like the weight `id`, when the graph reads just one of the two.
const Weight* likely_tie(const LogicalWeights& logical, WeightId id, const std::set<std::string>& lacking) {
  const Target& target = logical.target();
  const Weight& weight = target.at(id);
  const Weight* best = nullptr;
  for (const WeightId other_id : target.tensor_ids({id.model})) {
    const Weight& other = target.at(other_id);

    if (other.kind != WeightKind::parameter || lacking.contains(other.name) || other.meta.dtype != weight.meta.dtype ||
        other.meta.layout.shape != weight.meta.layout.shape || leaf_name(other.name) != leaf_name(weight.name) ||
        (logical.use_of(other_id) == Use::unread) == (logical.use_of(id) == Use::unread)) {
      continue;
    }
    // A rename fills the other weight, and this weight with it.
    if (logical.traced_tie_of(other_id) == id) return nullptr;
    if (best == nullptr || shared_parts(other.name, weight.name) > shared_parts(best->name, weight.name)) best = &other;
  }
  return best;
}

void advise_on(const Weight& weight, Faults& faults) {
  if (weight.kind == WeightKind::constant && leaf_name(weight.name).starts_with("lifted_tensor_")) {
    faults.advise(
        "A lifted_tensor_N is a torch.tensor([...]) made in forward(). An export on the meta device loses its values, "
        "and no checkpoint has them: register it as a buffer, or export with real inputs. If you know that it was "
        "zeros, --zeros NAME fills it.");
  } else if (weight.in_constants()) {
    faults.advise(
        "Checkpoints leave out non-persistent buffers and plain tensor attributes. Save them from a real model, with "
        "safetensors.torch.save_file({k: v.contiguous() for k, v in model.named_buffers()}, 'buffers.safetensors'), "
        "and add --weights buffers.safetensors. For a cache that starts as zeros, --zeros NAME is enough.");
  }
}

}  // namespace

void explain_unfilled(const LogicalWeights& logical, const NameMatcher& matcher, const std::vector<WeightId>& unfilled,
                      const SourceNames& source, const std::vector<WeightId>& unmatched, Faults& faults) {
  const Target& target = logical.target();
  const std::vector<NameAndShape>& spare = source.spare;
  std::vector<NameAndShape> wanted;
  for (const WeightId id : unfilled.empty() ? unmatched : unfilled) {
    wanted.push_back({target.at(id).name, target.at(id).meta.layout.shape, target.at(id).meta.dtype});
  }
  RenameSuggestion suggestion = suggest_renames(matcher, source, wanted);
  std::set<std::string> lacking;
  for (const WeightId id : unfilled) lacking.insert(target.at(id).name);
  for (const std::string& name : suggestion.covered) lacking.erase(name);

  for (const WeightId id : unfilled) {
    const Model& model = target.models[id.model];
    const Weight& weight = target.at(id);
    faults.add("{}: no values for this placeholder ({} {})", target.label_of(id), weight.meta.dtype_name(),
               shape_text(weight.meta.layout.shape));
    if (!lacking.contains(weight.name) || !model.program) continue;
    advise_on(weight, faults);
    constexpr size_t kMostTies = 100;  // More unfilled weights than this mean a missing checkpoint, not ties.
    if (weight.kind != WeightKind::parameter || lacking.size() > kMostTies) continue;
    // A traced tie follows the name that the graph reads.
    if (const Weight* other = logical.traced_tie_of(id) ? nullptr : likely_tie(logical, id, lacking)) {
      suggestion.flags.push_back("--tie " + shell_quoted(weight.name + "=" + other->name));
    }
  }
  if (!suggestion.flags.empty()) {
    faults.suggest(suggestion.flags);
  } else if (!unfilled.empty()) {
    faults.advise(
        spare.empty()
            ? "Give values with --weights SOURCE, or name a tie with --tie NAME=OTHER."
            : fmt::format("The sources have {} left over, such as {}; --rename, --rename-regex and --map change names.",
                          counted(spare.size(), "tensor"), spare.front().name));
  }
}

}  // namespace pt2kit
