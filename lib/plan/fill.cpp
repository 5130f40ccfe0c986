#include "lib/plan/fill.h"

#include <deque>

#include "formats/checkpoint/lora.h"
#include "formats/packed/packed_delta.h"
#include "formats/support/text.h"
#include "lib/edit/replace_edit.h"
#include "lib/edit/target_rules.h"
#include "lib/match/disjoint_sets.h"
#include "lib/match/graph_ties.h"
#include "lib/match/name_matcher.h"
#include "lib/match/tensor_map.h"
#include "lib/plan/unfilled.h"

namespace pt2kit {
namespace {

/// Values on offer for one weight.
struct Offer {
  size_t rank = 0;  // A later source outranks an earlier one, and any source outranks the archive itself.
  std::string file;
  NamedTensor values;
  const TargetRules* rules = nullptr;
};

class Filler {
 public:
  Filler(Archive& archive, const std::vector<size_t>& models, const MaterializeOptions& options, ChangeReport& report)
      : archive_(archive),
        models_(models),
        options_(options),
        report_(report),
        matcher_(archive, models, options.names),
        targets_(targets_of(archive, models)),
        offers_(targets_.size()),
        ties_(targets_.size()),
        own_rules_(archive),
        is_compiled_(archive.has_compiled_code(models)) {}

  ChangeSet plan(CrcAudit* audit) {
    for (const Path& path : options_.weights) {
      if (find_lora_folder(path)) fail_usage("{} is a LoRA adapter, which 'pt2 apply-delta' merges", path.string());
      take_offers(open_mapped_source(path, options_.names, audit));
    }
    if (!options_.weights.empty() &&
        std::ranges::none_of(offers_, [](const auto& offer) { return offer.has_value(); })) {
      faults_.add("no name in the sources matches a tensor of the archive");
    }
    matcher_.warn_of_idle_rules(report_.warnings);
    join_ties();
    std::map<size_t, std::vector<size_t>> groups;
    for (size_t i = 0; i < targets_.size(); ++i) groups[ties_.find(i)].push_back(i);
    for (const auto& [first, members] : groups) plan_group(members);
    if (adopted_ > 0)
      report_.notes.push_back(fmt::format("took {} from the xl weights, unchanged", counted(adopted_, "tensor")));
    if (options_.strict) refuse_leftovers();
    if (!faults_.empty() || !unfilled_.empty()) explain_unfilled(archive_, unfilled_, spare_, unoffered(), faults_);
    faults_.refuse_if_any(fmt::format("cannot materialize {}", archive_.name()));
    return std::move(changes_);
  }

 private:
  size_t index_of(Target target) const {
    return static_cast<size_t>(std::ranges::lower_bound(targets_, target) - targets_.begin());
  }
  Weight& weight(size_t index) { return weight_at(archive_, targets_[index]); }

  void take_offers(const TensorSet& source) {
    if (is_packed_delta(source)) fail_usage("{} is a packed delta, which 'pt2 apply-delta' applies", source.name);
    report_.warnings.insert(report_.warnings.end(), source.warnings.begin(), source.warnings.end());
    const TargetRules& rules = rules_.emplace_back(own_rules_.for_source(source));
    std::vector<std::string> names;
    for (const NamedTensor& item : source.tensors) names.push_back(item.name);
    const std::vector<NameMatch> matches = matcher_.match(names, faults_, report_.notes);
    for (size_t i = 0; i < matches.size(); ++i) {
      const NamedTensor& item = source.tensors[i];
      if (item.unreadable == kNoValues || matches[i].skipped) continue;
      if (const auto& target = matches[i].target) {
        offers_[index_of(*target)] = Offer{rules_.size(), source.name, item, &rules};
      } else if (!item.implied) {
        report_.unused.push_back(item.name);
        spare_.push_back({matches[i].name, item.tensor.shape});
        if (is_compiled_) {
          faults_.add("{}: the compiled package has no such weight", item.name);
          faults_.advise(std::string(kInlinedAdvice));
        }
      }
    }
  }

  void join_ties() {
    for (const auto& [name, other] : options_.names.ties) {
      const size_t a = index_of(matcher_.require(name));
      const size_t b = index_of(matcher_.require(other));
      if (weight(a).meta.layout.shape != weight(b).meta.layout.shape) {
        refuse("--tie {}={}: their shapes {} and {} differ", name, other, shape_text(weight(a).meta.layout.shape),
               shape_text(weight(b).meta.layout.shape));
      }
      ties_.join(a, b);
    }
    // Names over the same elements, in the archive or in a source.
    std::unordered_map<std::string, size_t> seen;
    const auto note = [&](size_t index, const Tensor& values) {
      if (!values.pieces.empty() && values.count() > 0)
        ties_.join(index, seen.emplace(values.alias_key(), index).first->second);
    };
    for (size_t i = 0; i < targets_.size(); ++i) {
      if (!weight(i).homes.empty()) note(i, archive_.values_of(weight(i).homes[0]));
      // Two caches may well start from one tensor of zeros, and must not end up as one.
      const auto& program = archive_.models[targets_[i].model].program;
      const bool may_be_written = weight(i).kind != WeightKind::parameter && program && program->mutates;
      if (const auto& offer = offers_[i]; offer && weight(i).is_missing() && !may_be_written)
        note(i, offer->values.tensor);
    }
    for (const size_t model : models_) join_graph_ties(model);
  }

  void join_graph_ties(size_t index) {
    const Model& model = archive_.models[index];
    if (!model.program || std::ranges::none_of(model.weights, &Weight::is_missing)) return;
    std::unordered_map<std::string_view, size_t> missing;
    for (size_t i = index_of({index, 0}); i < index_of({index + 1, 0}); ++i) {
      if (weight(i).is_missing()) missing.emplace(weight(i).name, i);
    }
    for (const auto& [unused, read] : find_weight_use(*model.program).ties) {
      if (missing.contains(unused) && missing.contains(read)) ties_.join(missing[unused], missing[read]);
    }
  }

  /// Whether a placeholder's xl storage can become its own as it is.
  bool can_adopt_home(const Weight& weight) const {
    if (weight.homes.empty()) return false;
    const Home& home = weight.homes[0];
    return archive_.is_raw(home.storage) && archive_.lies_in(home.storage, kXlFolder) &&
           home.dtype == weight.meta.dtype && home.layout.same_view(weight.meta.layout);
  }

  std::optional<Offer> best_offer(const std::vector<size_t>& members) {
    std::optional<Offer> best;
    for (const size_t member : members) {
      if (const auto& offer = offers_[member]; offer && (!best || offer->rank > best->rank)) best = offer;
    }
    if (best) return best;
    for (const size_t member : members) {
      if (weight(member).homes.empty()) continue;

      return Offer{0, archive_.name(), {weight(member).name, archive_.values_of(weight(member).homes[0])}, &own_rules_};
    }
    return std::nullopt;
  }

  /// Plans the names of one tensor.
  void plan_group(const std::vector<size_t>& members) {
    const std::optional<Offer> best = best_offer(members);
    std::vector<size_t> housed;
    for (const size_t member : members) {
      Weight& filled = weight(member);
      if (filled.placeholder && (!best || !filled.meta.opaque.empty())) {
        unfilled_.push_back(targets_[member]);
        continue;
      }
      const bool needs_home = filled.placeholder && !can_adopt_home(filled);
      if (best && best->rank == 0 && filled.placeholder && !needs_home) ++adopted_;
      if (best && (best->rank > 0 || needs_home)) {
        if (best->rank > 0 && !filled.homes.empty()) forget_version();
        const auto& own = offers_[member];
        add_change(member, own && own->rank == best->rank ? *own : *best);
        if (!own && best->values.name != filled.name)
          report_.notes.push_back(fmt::format("{} is tied to {}", filled.name, best->values.name));
      } else if (!filled.placeholder && filled.byte_count() > 0) {
        kept_.push_back(member);
      }
      // An empty tensor may share its entry with placeholders, and PyTorch would give it their dtype.
      const bool is_empty_on_meta = filled.byte_count() == 0 && filled.meta.opaque.empty() &&
                                    (filled.meta.device.is_meta() || filled.homes.empty());
      if (needs_home || is_empty_on_meta) give_home(member, housed);
      if (needs_home) housed.push_back(member);
      filled.placeholder = false;
    }
  }

  void forget_version() {
    std::optional<std::string>& version = archive_.notes.version;
    if (version)
      report_.notes.push_back(fmt::format("the weights are no longer version {}, so none is recorded", *version));
    version.reset();
  }

  void add_change(size_t member, const Offer& offer) {
    const Target target = targets_[member];
    try {
      ValueReader values =
          offer.rules->reader_for_change(target, offer.values.name, offer.values, weight(member).meta.layout.shape);
      const auto elements = static_cast<uint64_t>(values.source.count());
      const std::string from(name_of(values.source.dtype));
      changes_.add(archive_, target, offer.rank, std::make_shared<ReplaceEdit>(std::move(values)),
                   {"", "", offer.file, offer.values.name, "whole", from, "", elements});
    } catch (const Error& error) {
      faults_.add_error(label_of(archive_, target), error, offer.file);
    }
  }

  /// The graph was traced with the declared strides, so they stay. The offset goes, since NativeRT ignores it.
  void give_home(size_t member, const std::vector<size_t>& housed) {
    Weight& filled = weight(member);
    filled.meta.layout.offset = 0;
    Home home{archive_.storages.size(), filled.meta.dtype, filled.meta.layout};
    const auto mate = std::ranges::find_if(housed, [&](size_t other) {
      return targets_[other].model == targets_[member].model && weight(other).in_constants == filled.in_constants &&
             weight(other).meta.dtype == home.dtype && weight(other).meta.layout.same_view(home.layout);
    });
    if (mate != housed.end()) {
      home.storage = weight(*mate).homes[0].storage;
    } else {
      archive_.storages.push_back({Storage::kNoEntry, 0, zero_bytes(bytes_of(home.layout.extent(), home.dtype))});
    }
    std::erase_if(filled.homes, [&](const Home& old) {
      return filled.byte_count() == 0 || archive_.lies_in(old.storage, kXlFolder);
    });
    filled.homes.insert(filled.homes.begin(), std::move(home));
  }

  void refuse_leftovers() {
    for (const std::string& name : report_.unused)
      faults_.add("{}: no tensor of the archive takes it (--strict)", name);
    for (const size_t index : kept_) {
      if (is_selected(archive_.models[targets_[index].model].name, weight(index).name, options_.names.only,
                      options_.names.exclude))
        faults_.add("{}: no source replaces it (--strict)", label_of(archive_, targets_[index]));
    }
  }

  std::vector<Target> unoffered() const {
    std::vector<Target> targets;
    for (size_t i = 0; i < targets_.size(); ++i) {
      if (!offers_[i]) targets.push_back(targets_[i]);
    }
    return targets;
  }

  Archive& archive_;
  const std::vector<size_t>& models_;
  const MaterializeOptions& options_;
  ChangeReport& report_;
  NameMatcher matcher_;
  std::vector<Target> targets_;
  std::vector<std::optional<Offer>> offers_;
  DisjointSets ties_;
  TargetRules own_rules_;
  bool is_compiled_;
  std::deque<TargetRules> rules_;  // Of each source.

  std::vector<NameAndShape> spare_;
  std::vector<Target> unfilled_;
  std::vector<size_t> kept_;
  uint64_t adopted_ = 0;
  Faults faults_;
  ChangeSet changes_;
};

}  // namespace

ChangeSet plan_fill(Archive& archive, const std::vector<size_t>& models, const MaterializeOptions& options,
                    CrcAudit* audit, ChangeReport& report) {
  return Filler(archive, models, options, report).plan(audit);
}

}  // namespace pt2kit
