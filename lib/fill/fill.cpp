#include "lib/fill/fill.h"

#include <algorithm>

#include "formats/checkpoint/xor_delta.h"
#include "formats/packed/packed_file.h"
#include "formats/support/text.h"
#include "lib/delta/adapter_record.h"
#include "lib/delta/change_planner.h"
#include "lib/delta/lineage.h"
#include "lib/edit/replace_edit.h"
#include "lib/fill/fill_sources.h"
#include "lib/fill/placeholder_views.h"
#include "lib/fill/unfilled.h"
#include "lib/match/unused.h"
#include "lib/open/location.h"
#include "lib/open/source.h"

namespace pt2kit {
namespace {

/// What happens to one weight.
enum class Fate : uint8_t {
  kept,      // It has values, and no source has others.
  replaced,  // A source has values for the weight.
  adopted,   // Its xl storage becomes its own as it is.
  copied,    // A placeholder, whose values the target has in another form or under a tied name.
  zeroed,
  unfilled,
};

/// Gives each weight of a target the values of the last source that has it, and each filled placeholder a view.
class Filler {
 public:
  Filler(Operation& operation, Plan& plan, const MaterializeOptions& options, ChangePlanner::Purpose purpose)
      : plan_(plan),
        source_(plan.source()),
        options_(options),
        planner_(operation, plan, options.names, purpose),
        matcher_(planner_.matcher()),
        logical_(plan.logical()),
        faults_(planner_.faults()) {}

  void add_source(TensorSet set) {
    std::erase_if(set.tensors, [](const NamedTensor& item) { return item.unreadable == kNoValues; });
    const MatchedSource& source = matcher_.match({std::move(set)});
    for (const auto& [id, match] : source.matches) {
      if (match.item->form != Form::whole)
        fail_usage("{} holds {} of {}, which 'pt2 apply-delta' applies", source.file.set.name,
                   name_of(match.item->form), printable(match.item->name));
    }
  }

  void fill_for_serving() {
    add_changes(OnUnused::ignore_if_complete);
    report_xl_and_zeros();
    record_adapters(plan_, matcher_, matcher_.sources());
    settle_version();
    planner_.check();
    if (options_.strict) refuse_leftovers();
    if (!faults_.empty() || !by_fate_[Fate::unfilled].empty())
      explain_unfilled(logical_, matcher_.names(), by_fate_[Fate::unfilled], names_of(matcher_.sources()), unmatched(),
                       faults_);
    faults_.refuse_if_any(fmt::format("cannot materialize {}", source_.name));
  }

  GivenWeights fill_as_base() {
    add_changes(OnUnused::refuse_all);
    const MatchedSource& source = *matcher_.sources().at(0);
    if (!faults_.empty())
      explain_unfilled(logical_, matcher_.names(), {}, names_of(matcher_.sources()), unmatched(), faults_);
    faults_.refuse_if_any(fmt::format("{} does not fit {}", source.file.set.name, source_.name));
    GivenWeights given{matcher_.left_out(matcher_.sources(), Matcher::Given::in_full), {}};
    for (const auto& [id, match] : source.matches) {
      const NamedTensor& values = *match.item->values;
      if (!values.unreadable.empty()) plan_.reshape().at(id).raw = values.raw;
      for (const QuantizedIndex::Entry* entry : values.quantized ? match.quantized.first(0) : match.quantized)
        given.floats.emplace(entry->floats, values.tensor);
    }
    return given;
  }

 private:
  void add_changes(OnUnused on_unused) {
    const FillSources sources(matcher_);
    check_tied_shapes();
    sources.check_traced_ties(faults_);
    const TieGroups tensors = sources.tensors();
    for (const WeightId id : source_.tensor_ids(plan_.models)) {
      if (tensors.first_of(id) == id) fill_tensor(sources, tensors.group_of(id));
    }
    fill_quantized(sources);
    check_sources_are_used(on_unused);
  }

  void check_tied_shapes() const {
    for (const WeightId id : source_.tensor_ids(plan_.models)) {
      const Weight& first = logical_.target().at(matcher_.ties().named.first_of(id));
      const Weight& other = source_.at(id);
      if (other.meta.layout.shape == first.meta.layout.shape) continue;
      refuse("--tie {}={}: their shapes {} and {} differ", first.name, other.name, shape_text(first.meta.layout.shape),
             shape_text(other.meta.layout.shape));
    }
  }

  /// `names` are all the names of one tensor.
  void fill_tensor(const FillSources& sources, const std::vector<WeightId>& names) {
    const LatestMatch* latest = sources.latest(names);
    const auto encoded = std::ranges::find_if(names, [&](WeightId id) { return sources.is_encoded(id); });
    const auto holder = std::ranges::find_if(names, [&](WeightId id) { return !source_.at(id).views.empty(); });
    const bool is_given = latest != nullptr || encoded != names.end();

    std::vector<WeightId> filled;
    for (const WeightId id : names) {
      const Fate fate =
          !is_given && takes_zeros(names) ? Fate::zeroed : fate_of(source_.at(id), is_given, holder != names.end());
      by_fate_[fate].push_back(id);
      if (fate != Fate::unfilled) filled.push_back(id);
      if (fate == Fate::replaced && !source_.at(id).views.empty()) overwrites_values_ = true;
      if (fate == Fate::replaced && latest != nullptr) take_values(id, sources.own(id), *latest);
      if (fate == Fate::replaced && latest == nullptr && !sources.is_encoded(id)) check_follows_part(id, *encoded);
      if (fate == Fate::copied) copy_values(id, *holder);
    }
    give_views(plan_, filled);
  }

  Fate fate_of(const Weight& weight, bool is_given, bool has_values) const {
    if (weight.is_placeholder() && (!(is_given || has_values) || !weight.meta.opaque.empty())) return Fate::unfilled;
    if (is_given) return Fate::replaced;
    if (!weight.is_placeholder()) return Fate::kept;
    return can_adopt_view(source_, weight) ? Fate::adopted : Fate::copied;
  }

  bool takes_zeros(const std::vector<WeightId>& names) const {
    const auto can = [&](WeightId id) { return source_.at(id).is_missing() && source_.at(id).meta.opaque.empty(); };
    const auto is_asked = [&](WeightId id) { return logical_.is_idle_counter(id) || matches(options_.zeros, id); };
    return std::ranges::all_of(names, can) && std::ranges::any_of(names, is_asked);
  }

  bool matches(const std::vector<std::string>& globs, WeightId id) const {
    return matches_weight(globs, source_.models[id.model].name, source_.at(id).name);
  }

  /// A name keeps its own values if they are as late as the latest, so that a source that contradicts a tie is noticed.
  void take_values(WeightId id, const LatestMatch* own, const LatestMatch& latest) {
    const std::string& name = source_.at(id).name;
    const LatestMatch& taken = own != nullptr && own->pass == latest.pass ? *own : latest;
    add(taken, {id, taken.match->item});
    if (own != nullptr && own != &taken)
      plan_.report.warnings.push_back(
          fmt::format("{} is tied to {}, so it takes that from {} and not its own values from {}", name,
                      latest.values().name, latest.source->file.set.name, own->source->file.set.name));
    if (own == nullptr && latest.values().name != name)
      plan_.report.notes.push_back(fmt::format("{} is tied to {}", name, latest.values().name));
  }

  void add(const LatestMatch& from, const Match& match) {
    keeps_to_version_ &= from.source->file.metadata_value(kTakenFromVersionKey) == plan_.provenance.version;
    planner_.add(*from.source, match, from.pass);
  }

  /// Fills a placeholder with the values that the target has for `holder`.
  void copy_values(WeightId id, WeightId holder) {
    const NamedTensor values{source_.at(holder).name, source_.values_of(source_.at(holder).views[0])};
    try {
      ValueReader reader = TargetRules(logical_).reader_for(id, values, source_.at(id).meta.layout.shape);
      plan_.changes.push_back({.id = id,
                               .edit = std::make_shared<ReplaceEdit>(std::move(reader)),
                               .source = source_.name,
                               .source_name = values.name,
                               .from = values.tensor.dtype,
                               .elements = static_cast<uint64_t>(values.tensor.count()),
                               .is_from_target = true});
    } catch (const Error& error) {
      faults_.add_error(source_.label_of(id), error, source_.name);
    }
    if (id != holder) plan_.report.notes.push_back(fmt::format("{} is tied to {}", source_.at(id).name, values.name));
  }

  /// The codes of a quantized weight reach another name only through bytes that both share.
  void check_follows_part(WeightId id, WeightId part) {
    if (source_.at(id).is_placeholder() || !share_elements(source_, id, part))
      faults_.add("{}: it is tied to {}, a part of a quantized weight; give it values under its own name",
                  source_.label_of(id), source_.label_of(part));
  }

  void fill_quantized(const FillSources& sources) {
    planner_.quantizer().follow_copies(0);
    for (const auto& [floats, given] : sources.quantized()) {
      const auto& [entry, latest] = given;
      add(latest, {floats, latest.match->item, std::span(&entry, 1)});
    }
    for (const QuantizedIndex::Entry& entry : logical_.quantized().entries()) {
      const Weight& buffer = source_.at(entry.parts[0]);
      const bool lacks_table = sources.is_encoded(entry.parts[0]) && sources.own(entry.parts[0]) == nullptr &&
                               !sources.quantized().contains(entry.floats) && element_count(entry.weight->shape) > 0;
      if (lacks_table && (options_.strict || (buffer.is_placeholder() && !can_adopt_view(source_, buffer))))
        faults_.add("{}: the sources have other tables of {}, and not this one",
                    logical_.target().label_of(entry.floats), buffer.name);
    }
  }

  void check_sources_are_used(OnUnused on_unused) {
    const auto& sources = matcher_.sources();
    if (!sources.empty() && std::ranges::all_of(sources, [](const MatchedSource* one) { return one->matches.empty(); }))
      faults_.add("no name in the sources matches a tensor of the {}", source_.noun());
    if (std::ranges::all_of(sources, [](const MatchedSource* one) { return one->unused.empty(); })) return;
    // A placeholder that stays unfilled gets a fault of its own.
    const std::set<WeightId> unfilled(by_fate_[Fate::unfilled].begin(), by_fate_[Fate::unfilled].end());
    std::vector<WeightId> kept = matcher_.left_out(sources, Matcher::Given::in_part);
    std::erase_if(kept, [&](WeightId id) { return unfilled.contains(id); });
    check_unused(matcher_, sources, std::move(kept), on_unused, faults_, plan_.report);
  }

  void report_xl_and_zeros() {
    if (const size_t count = by_fate_[Fate::adopted].size(); count > 0)
      plan_.report.notes.push_back(fmt::format("took {} from the xl weights, unchanged", counted(count, "tensor")));
    const std::vector<WeightId>& zeroed = by_fate_[Fate::zeroed];
    std::vector<std::string> names;
    std::vector<std::string> parameters;
    for (const WeightId id : zeroed) {
      (source_.at(id).kind == WeightKind::parameter ? parameters : names).push_back(source_.label_of(id));
      keeps_to_version_ &= logical_.is_idle_counter(id) || logical_.is_cache(id);
    }
    if (!names.empty()) plan_.report.notes.push_back("zeros fill " + first_few(std::move(names)));
    if (!parameters.empty())
      plan_.report.warnings.push_back("zeros fill the parameters " + first_few(std::move(parameters)));
    for (const std::string& glob : options_.zeros) {
      if (std::ranges::none_of(zeroed, [&](WeightId id) { return matches({glob}, id); }))
        plan_.report.warnings.push_back(fmt::format("--zeros {} matches no placeholder that is left unfilled", glob));
    }
  }

  void settle_version() {
    if (!options_.version.empty()) return record_version(plan_, options_.version);
    if (!plan_.provenance.version) return;
    if (overwrites_values_) {
      plan_.report.notes.push_back(
          fmt::format("the weights are no longer version {}, so none is recorded", *plan_.provenance.version));
      plan_.provenance.set_version(std::nullopt);
      plan_.provenance.is_modified = false;
    } else if (!keeps_to_version_) {
      set_modified(plan_, "the placeholders get values that were not taken from this archive");
    }
  }

  void refuse_leftovers() {
    for (const std::string& name : plan_.report.unused)
      faults_.add("{}: no tensor of the archive takes it (--strict)", name);
    for (const WeightId id : by_fate_[Fate::kept]) {
      if (source_.at(id).byte_count() > 0 && !logical_.is_idle_counter(id) && !logical_.quantized().is_accessory(id) &&
          matcher_.is_selected(id))
        faults_.add("{}: no source replaces it (--strict)", source_.label_of(id));
    }
  }

  std::vector<WeightId> unmatched() const {
    std::vector<WeightId> ids = source_.tensor_ids(plan_.models);
    std::erase_if(ids, [&](WeightId id) {
      return std::ranges::any_of(matcher_.sources(),
                                 [&](const MatchedSource* one) { return one->matches.contains(id); });
    });
    return ids;
  }

  Plan& plan_;
  const Target& source_;
  const MaterializeOptions& options_;
  ChangePlanner planner_;
  Matcher& matcher_;
  const LogicalWeights& logical_;
  Faults& faults_;
  std::map<Fate, std::vector<WeightId>> by_fate_;
  bool overwrites_values_ = false;
  bool keeps_to_version_ = true;
};

TensorSet open_whole_tensors(Operation& operation, const Path& given, const std::string& key) {
  Location& location = locate(operation, given);
  const Path& path = location.path;
  if (is_lora(path, operation.inputs()))
    fail_usage("{} is a LoRA adapter, which 'pt2 apply-delta' merges", path.string());
  TensorSet set = open_source(operation, location, {}, key).set;
  if (is_packed_delta(set)) fail_usage("{} is a packed delta, which 'pt2 apply-delta' applies", set.name);
  if (is_xor_delta(set)) fail_usage("{} is an XOR delta, which 'pt2 apply-delta' applies", set.name);
  return set;
}

}  // namespace

void plan_fill(Operation& operation, Plan& plan, const MaterializeOptions& options) {
  Filler filler(operation, plan, options, ChangePlanner::Purpose::serve);
  for (const Path& path : options.weights) filler.add_source(open_whole_tensors(operation, path, options.names.key));
  filler.fill_for_serving();
}

GivenWeights plan_base(Operation& operation, Plan& plan, TensorSet source, const NameRules& rules) {
  const MaterializeOptions options{.names = rules};
  Filler filler(operation, plan, options, ChangePlanner::Purpose::describe);
  filler.add_source(std::move(source));
  return filler.fill_as_base();
}

}  // namespace pt2kit
