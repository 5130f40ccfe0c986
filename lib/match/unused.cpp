#include "lib/match/unused.h"

#include <algorithm>

#include "formats/support/text.h"

namespace pt2kit {
namespace {

constexpr const char* kRenameAdvice =
    "--rename, --rename-regex and --map change names, and a map also splits or fuses tensors.";

/// Whether an item has the size of a weight, or of several such weights fused, or of one part of it.
bool could_be_meant_for(const SourceItem& item, const Weight& weight) {
  const Shape& shape = weight.meta.layout.shape;
  if (is_floating(item.dtype) != is_floating(weight.meta.dtype) && !could_be_codes(weight.meta.dtype)) return false;
  if (item.form == Form::elements) return true;
  if (item.form == Form::rows) return row_length_of(item.shape) == row_length_of(shape);
  const int64_t given = element_count(item.shape);
  const int64_t wanted = element_count(shape);
  if (given == wanted) return true;
  return given > 0 && item.shape.size() > 1 && shape.size() > 1 && (given % wanted == 0 || wanted % given == 0);
}

class UnusedCheck {
 public:
  UnusedCheck(const Matcher& matcher, std::vector<WeightId> kept, OnUnused policy, Faults& faults)
      : matcher_(matcher), target_(matcher.logical().target()), policy_(policy), faults_(faults) {
    std::erase_if(kept,
                  [&](WeightId id) { return !matcher.is_selected(id) || matcher.logical().use_of(id) == Use::unread; });
    for (const WeightId id : kept) {
      const Weight& weight = target_.at(id);
      kept_by_kind_.emplace(std::pair(weight.meta.layout.shape, weight.meta.dtype), id);
      if (!kept_parameter_ && matcher.logical().is_trained(id)) kept_parameter_ = id;
    }
    for (const WeightId id : matcher.logical().quantized().named_ids(matcher.models()))
      patterns_.insert(without_numbers(target_.at(id).name));
  }

  void check(const UnusedItem& unused, const MatchedSource& source) {
    const SourceItem& item = *unused.item;
    const std::string lacks =
        fmt::format("{}: {} has it, and the {} has no such tensor", item.name, source.file.set.name, target_.noun());
    if (is_lora_factor(item.name)) return refuse_unmerged_lora(item);
    if (target_.has_compiled_code(matcher_.models())) {
      // Compiled code drops a batch norm's count of batches, on which no output depends.
      if (leaf_name(item.name) == "num_batches_tracked") return;
      faults_.add("{}", lacks);
      return faults_.advise(std::string(kInlinedAdvice));
    }
    if (is_untied_head(item) && policy_ != OnUnused::ignore && policy_ != OnUnused::ignore_if_complete) {
      faults_.add("{}: config.json ties it to the embedding, and {} changes the two apart", item.name,
                  source.file.set.name);
      faults_.advise(
          "One tensor cannot hold both. Merge any adapter into a model that is not tied, and serve that folder.");
      is_safe_to_ignore_ = false;
      return;
    }
    const std::optional<std::string> danger = danger_of(unused);
    // An archive may be meant to hold only the main model of a folder.
    const bool is_other_model = item.values != nullptr && !source.file.set.components.empty() &&
                                !item.values->model.empty() && !target_.is_checkpoint;
    if (is_other_model || policy_ == OnUnused::ignore || policy_ == OnUnused::ignore_if_complete) {
      if (danger) faults_.add({Check::unused_tensors, fmt::format("{}; {}", lacks, *danger), kRenameAdvice});
      return;
    }
    faults_.add("{}", lacks);
    if (looks_like_half_of_pair(item.name))
      faults_.advise("NAME.values goes with NAME.rows or NAME.indices, and the delta lacks one of a pair.");
    has_refused_ = true;
    is_safe_to_ignore_ &= !danger && !source.matches.empty();
  }

  void finish() {
    if (!has_refused_) return;
    faults_.advise(kRenameAdvice);
    if (is_safe_to_ignore_ && policy_ == OnUnused::refuse_and_offer_flag)
      faults_.advise("No weight that stays as it was could take these tensors, so --ignore-unknown may skip them.");
  }

 private:
  void refuse_unmerged_lora(const SourceItem& item) {
    if (std::exchange(has_refused_lora_, true)) return;
    faults_.add("{}: it is part of a LoRA that is not merged, and would be left behind", item.name);
    faults_.advise(
        "Save the model after merge_and_unload(), or give the adapter's folder from save_pretrained() as a delta.");
    is_safe_to_ignore_ = false;
  }

  /// Why passing over an item may give the wrong model.
  std::optional<std::string> danger_of(const UnusedItem& unused) const {
    const SourceItem& item = *unused.item;
    if (is_untied_head(item)) return "config.json ties the output layer to the embedding, and the source does not";
    if (is_lost_bias(unused)) return "its layer has no bias there";
    for (const auto& [kind, id] : kept_by_kind_) {
      if (could_be_meant_for(item, target_.at(id)))
        return fmt::format("it may be meant for {}, which would stay as it was", target_.label_of(id));
    }
    if (policy_ == OnUnused::ignore_if_complete && kept_parameter_)
      return fmt::format("{} would stay as it was", target_.label_of(*kept_parameter_));
    // A stage of a pipeline takes some layers of a checkpoint on purpose, and says so with --ignore-unknown.
    if (policy_ != OnUnused::ignore && patterns_.contains(without_numbers(unused.renamed)) &&
        !matcher_.names().knows(unused.renamed))
      return "the source has more layers than the target";
    return std::nullopt;
  }

  bool is_untied_head(const SourceItem& item) const {
    const std::optional<TiedHead>& tie = matcher_.ties().configured;
    return tie && !tie->head && is_named_as_head(item.name) &&
           std::ranges::is_permutation(item.shape, target_.at(tie->embedding).meta.layout.shape);
  }

  bool is_lost_bias(const UnusedItem& unused) const {
    constexpr int64_t kSampledValues = 1 << 12;
    const NamedTensor* values = unused.item->values;
    return leaf_name(unused.renamed) == "bias" && values != nullptr && values->unreadable.empty() &&
           values->tensor.shape.size() == 1 && !matcher_.names().knows(unused.renamed) &&
           matcher_.names().knows(std::string(parent_module(unused.renamed)) + ".weight") &&
           std::ranges::any_of(numbers_of(values->tensor, kSampledValues), [](double value) { return value != 0; });
  }

  const Matcher& matcher_;
  const Target& target_;
  OnUnused policy_;
  Faults& faults_;
  std::map<std::pair<Shape, DType>, WeightId> kept_by_kind_;  // One weight of each shape and dtype.
  std::optional<WeightId> kept_parameter_;
  std::unordered_set<std::string> patterns_;
  bool has_refused_ = false;
  bool has_refused_lora_ = false;
  bool is_safe_to_ignore_ = true;
};

}  // namespace

void check_unused(const Matcher& matcher, std::span<const MatchedSource* const> sources, std::vector<WeightId> kept,
                  OnUnused policy, Faults& faults, ChangeReport& report) {
  UnusedCheck check(matcher, std::move(kept), policy, faults);
  for (const MatchedSource* source : sources) {
    for (const UnusedItem& unused : source->unused) {
      report.unused.push_back(unused.item->name);
      check.check(unused, *source);
    }
  }
  check.finish();
}

SourceNames names_of(std::span<const MatchedSource* const> sources) {
  SourceNames names;
  for (const MatchedSource* source : sources) {
    for (const auto& [id, match] : source->matches) {
      if (!match.is_through_tie) names.settled.push_back(match.item->name);
    }
    for (const UnusedItem& unused : source->unused)
      names.spare.push_back({unused.item->name, unused.item->shape, unused.item->dtype});
  }
  return names;
}

}  // namespace pt2kit
