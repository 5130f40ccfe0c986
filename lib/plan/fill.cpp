#include "lib/plan/fill.h"

#include "formats/support/text.h"
#include "lib/edit/replace_edit.h"
#include "lib/match/ties.h"
#include "lib/plan/lineage.h"
#include "lib/plan/offers.h"
#include "lib/plan/quantizer.h"
#include "lib/plan/reach.h"
#include "lib/plan/unfilled.h"

namespace pt2kit {
namespace {

/// Joins the names that lie over the same elements, in the target or in a source.
void join_aliases(const Plan& plan, const LogicalWeights& logical, const Offers& offers, Ties& ties) {
  const Target& target = plan.source();
  std::unordered_map<std::string, WeightId> first_names;
  const auto note = [&](WeightId id, const Tensor& values) {
    if (!values.pieces.empty() && values.count() > 0)
      ties.join(id, first_names.emplace(values.alias_key(), id).first->second);
  };
  for (const WeightId id : target.tensor_ids(plan.models)) {
    const Weight& weight = target.at(id);
    if (!weight.homes.empty()) note(id, target.values_of(weight.homes[0]));
    // Two caches may well start from one tensor of zeros, and must not end up as one.
    const bool may_be_written = logical.use_of(id) == Use::written;
    if (const Offer* offer = offers.named(id);
        offer != nullptr && !offer->part && weight.is_missing() && !may_be_written)
      note(id, offer->values.tensor);
  }
}

void join_traced_ties(const Plan& plan, const LogicalWeights& logical, Ties& ties) {
  const Target& target = plan.source();
  for (const WeightId id : target.tensor_ids(plan.models)) {
    const auto other = target.at(id).is_missing() ? logical.traced_tie_of(id) : std::nullopt;
    if (other && target.at(*other).is_missing()) ties.join(id, *other);
  }
}

/// A checkpoint may store a tie under a name that the graph never reads, as T5's `shared`. If that differs from the
/// name that the graph reads, the export may tie more than the checkpoint does, and nothing says which a missing name
/// means.
void check_traced_ties(const Plan& plan, const LogicalWeights& logical, const Offers& offers, const Ties& known,
                       Faults& faults) {
  const Target& target = plan.source();
  std::multimap<std::pair<std::string_view, Shape>, WeightId> idle;
  std::vector<std::pair<WeightId, WeightId>> borrowers;
  for (const WeightId id : target.tensor_ids(plan.models)) {
    const Weight& weight = target.at(id);
    if (!weight.is_missing() || weight.kind != WeightKind::parameter || logical.use_of(id) != Use::unread) continue;
    const auto lender = logical.traced_tie_of(id);
    if (!lender && offers.named(id) != nullptr)
      idle.emplace(std::pair(leaf_name(weight.name), weight.meta.layout.shape), id);
    if (lender && offers.named(*lender) != nullptr && !offers.best_for(known.group_of(id)))
      borrowers.emplace_back(id, *lender);
  }
  for (const auto& [id, lender] : borrowers) {
    const Weight& weight = target.at(id);
    for (auto [other, end] = idle.equal_range({leaf_name(weight.name), weight.meta.layout.shape}); other != end;
         ++other) {
      if (offers.named(other->second)->values.tensor.has_values_of(offers.named(lender)->values.tensor)) continue;
      faults.add("{}: the export ties it to {}, but the sources may mean {}, which has other values and is never read",
                 target.label_of(id), target.label_of(lender), target.label_of(other->second));
      faults.advise("Export the model with the ties that its checkpoint has, as from_pretrained builds it.");
      break;
    }
  }
}

/// What becomes of one weight.
enum class Fate : uint8_t {
  kept,      // It has values, and no source has others.
  replaced,  // A source has values for it.
  adopted,   // Its xl storage becomes its own as it is.
  copied,    // A placeholder, whose values the target has in another form or under a tied name.
  zeroed,
  unfilled,
};

class Filler {
 public:
  Filler(Operation& operation, Plan& plan, const MaterializeOptions& options)
      : plan_(plan),
        source_(plan.source()),
        options_(options),
        logical_(source_),
        matcher_(logical_.quantized(), plan.models, options.names),
        offers_(operation, plan, logical_, matcher_, options, faults_) {}

  void fill() {
    Ties ties(matcher_, offers_.plain_ties());
    check_same_shapes(ties);
    join_aliases(plan_, logical_, offers_, ties);
    check_traced_ties(plan_, logical_, offers_, ties, faults_);
    join_traced_ties(plan_, logical_, ties);
    for (const WeightId id : source_.tensor_ids(plan_.models)) {
      if (ties.first_of(id) == id) fill_tensor(ties.group_of(id));
    }
    quantize();
    if (const size_t count = by_fate_[Fate::adopted].size(); count > 0)
      plan_.report.notes.push_back(fmt::format("took {} from the xl weights, unchanged", counted(count, "tensor")));
    report_zeros();
    settle_version();
    check_reach(plan_, logical_, overwritten_, faults_);
    if (options_.strict) refuse_leftovers();
    if (!faults_.empty() || !by_fate_[Fate::unfilled].empty())
      explain_unfilled(logical_, matcher_, by_fate_[Fate::unfilled], offers_.names(), unoffered(), faults_);
    faults_.refuse_if_any(fmt::format("cannot materialize {}", source_.name));
  }

 private:
  /// `names` are all the names of one tensor.
  void fill_tensor(const std::vector<WeightId>& names) {
    const std::optional<Offer> best = offers_.best_for(names);
    std::vector<WeightId> housed;
    for (const WeightId id : names) {
      const Fate fate = !best && takes_zeros(names) ? Fate::zeroed : fate_of(source_.at(id), best);
      by_fate_[fate].push_back(id);
      if (fate == Fate::unfilled) continue;
      if (best && (fate == Fate::replaced || fate == Fate::copied)) take_values(id, *best);
      settle(id, housed);
    }
  }

  void quantize() {
    Quantizer quantizer(plan_, logical_, options_.recipe);
    quantizer.follow_copies(0);
    for (const auto& [id, offered] : offers_.quantized()) {
      const auto& [entry, offer] = offered;
      try {
        quantizer.add(*entry, propose_whole(offer.values), TargetRules(logical_, offer.scales), offer.file,
                      offer.source);
      } catch (const Error& error) {
        faults_.add_error(logical_.target().label_of(id), error, offer.file);
      }
    }
    for (const QuantizedIndex::Entry& entry : logical_.quantized().entries()) {
      const Weight& buffer = source_.at(entry.parts[0]);
      const Offer* offer = offers_.named(entry.parts[0]);
      if (offer == nullptr || !offer->part || offers_.quantized().contains(entry.floats) ||
          element_count(entry.weight->shape) == 0)
        continue;
      if (options_.strict || (buffer.is_placeholder() && !can_adopt_home(buffer)))
        faults_.add("{}: the sources have other tables of {}, and not this one",
                    logical_.target().label_of(entry.floats), buffer.name);
    }
  }

  /// The changes of a part come from `quantize`, and reach another name only through the bytes that both share.
  void check_follows_part(WeightId id, WeightId part) {
    const Weight& weight = source_.at(id);
    const Weight& other = source_.at(part);
    const bool is_shared = !weight.is_placeholder() && !weight.homes.empty() && !other.homes.empty() &&
                           source_.values_of(weight.homes[0]).is_alias_of(source_.values_of(other.homes[0]));
    if (id != part && !is_shared)
      faults_.add("{}: it is tied to {}, a part of a quantized weight; give it values under its own name",
                  source_.label_of(id), source_.label_of(part));
  }

  bool takes_zeros(const std::vector<WeightId>& names) const {
    const auto can = [&](WeightId id) { return source_.at(id).is_missing() && source_.at(id).meta.opaque.empty(); };
    const auto is_asked = [&](WeightId id) { return logical_.is_idle_counter(id) || matches(options_.zeros, id); };
    return std::ranges::all_of(names, can) && std::ranges::any_of(names, is_asked);
  }

  bool matches(const std::vector<std::string>& globs, WeightId id) const {
    return matches_weight(globs, source_.models[id.model].name, source_.at(id).name);
  }

  void report_zeros() {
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

  void check_same_shapes(const Ties& named) const {
    for (const WeightId id : source_.tensor_ids(plan_.models)) {
      const Weight& first = source_.at(named.first_of(id));
      const Weight& other = source_.at(id);
      if (other.meta.layout.shape == first.meta.layout.shape) continue;
      refuse("--tie {}={}: their shapes {} and {} differ", first.name, other.name, shape_text(first.meta.layout.shape),
             shape_text(other.meta.layout.shape));
    }
  }

  Fate fate_of(const Weight& weight, const std::optional<Offer>& best) const {
    if (weight.is_placeholder() && (!best || !weight.meta.opaque.empty())) return Fate::unfilled;
    if (best && best->source > 0) return Fate::replaced;
    if (!weight.is_placeholder()) return Fate::kept;
    return can_adopt_home(weight) ? Fate::adopted : Fate::copied;
  }

  bool can_adopt_home(const Weight& weight) const {
    if (weight.homes.empty()) return false;
    const Home& home = weight.homes[0];
    const Storage& storage = source_.storages[home.storage];
    return storage.is_whole_entry() && storage.is_xl && home.dtype == weight.meta.dtype &&
           home.layout.same_view(weight.meta.layout);
  }

  /// A name keeps its own values if they are as late as the best, so that a source that contradicts a tie is noticed.
  void take_values(WeightId id, const Offer& best) {
    const Weight& weight = source_.at(id);
    if (best.source > 0 && !weight.homes.empty()) overwritten_.push_back(id);
    keeps_to_version_ &= best.source == 0 || best.version == plan_.notes.version;
    const Offer* own = offers_.named(id);
    add_change(id, own != nullptr && own->source == best.source ? *own : best);
    if (own != nullptr && own->source != best.source)
      plan_.report.warnings.push_back(
          fmt::format("{} is tied to {}, so it takes that from {} and not its own values from {}", weight.name,
                      best.values.name, best.file, own->file));
    if (own == nullptr && best.values.name != weight.name)
      plan_.report.notes.push_back(fmt::format("{} is tied to {}", weight.name, best.values.name));
  }

  void settle_version() {
    if (!options_.version.empty()) return record_version(plan_, options_.version);
    if (!plan_.notes.version) return;
    if (!overwritten_.empty()) {
      plan_.report.notes.push_back(
          fmt::format("the weights are no longer version {}, so none is recorded", *plan_.notes.version));
      plan_.notes.version.reset();
      plan_.notes.is_modified = false;
    } else if (!keeps_to_version_) {
      mark_modified(plan_, "the placeholders get values that were not taken from this archive");
    }
  }

  void add_change(WeightId id, const Offer& offer) {
    if (offer.part) return check_follows_part(id, *offer.part);
    const Tensor& values = offer.values.tensor;
    try {
      ValueReader reader =
          TargetRules(logical_, offer.scales).reader_for_change(id, offer.values, source_.at(id).meta.layout.shape);
      plan_.changes.push_back({.id = id,
                               .step = offer.source,
                               .edit = std::make_shared<ReplaceEdit>(std::move(reader)),
                               .source = offer.file,
                               .source_name = offer.values.name,
                               .from = values.dtype,
                               .elements = static_cast<uint64_t>(values.count())});
    } catch (const Error& error) {
      faults_.add_error(source_.label_of(id), error, offer.file);
    }
  }

  /// Makes a weight an ordinary one with a home. `housed` lists the tensor's other names that got a new one.
  void settle(WeightId id, std::vector<WeightId>& housed) {
    const Weight& weight = source_.at(id);
    const bool needs_home = weight.is_placeholder() && !can_adopt_home(weight);
    // An empty tensor may share its entry with placeholders, and PyTorch would give it their dtype.
    const bool is_empty_on_meta = weight.byte_count() == 0 && weight.meta.opaque.empty() &&
                                  (weight.meta.device.is_meta() || weight.homes.empty());
    if (needs_home || is_empty_on_meta) give_home(id, housed);
    if (needs_home) housed.push_back(id);
    if (!weight.is_placeholder()) return;
    plan_.reshape().at(id).content = Weight::Content::values;
    plan_.restructured.insert(id.model);
  }

  /// The graph was traced with the declared strides, so they stay. The offset goes, since NativeRT ignores it.
  void give_home(WeightId id, const std::vector<WeightId>& housed) {
    Target& result = plan_.reshape();
    Weight& weight = result.at(id);
    weight.meta.layout.offset = 0;
    Home home{result.storages.size(), weight.meta.dtype, weight.meta.layout};
    const auto mate = std::ranges::find_if(housed, [&](WeightId other_id) {
      const Weight& other = result.at(other_id);
      return other_id.model == id.model && other.in_constants() == weight.in_constants() &&
             other.meta.dtype == home.dtype && other.meta.layout.same_view(home.layout);
    });
    if (mate != housed.end()) {
      home.storage = result.at(*mate).homes[0].storage;
    } else {
      result.storages.push_back({zero_bytes(bytes_of(home.layout.extent(), home.dtype))});
    }
    std::erase_if(weight.homes,
                  [&](const Home& old) { return weight.byte_count() == 0 || result.storages[old.storage].is_xl; });
    weight.homes.insert(weight.homes.begin(), std::move(home));
  }

  void refuse_leftovers() {
    for (const std::string& name : plan_.report.unused)
      faults_.add("{}: no tensor of the archive takes it (--strict)", name);
    for (const WeightId id : by_fate_[Fate::kept]) {
      const Weight& weight = source_.at(id);
      if (weight.byte_count() > 0 && !logical_.is_idle_counter(id) && !logical_.quantized().is_accessory(id) &&
          is_selected(source_.models[id.model].name, weight.name, options_.names.only, options_.names.exclude))
        faults_.add("{}: no source replaces it (--strict)", source_.label_of(id));
    }
  }

  std::vector<WeightId> unoffered() const {
    std::vector<WeightId> ids = source_.tensor_ids(plan_.models);
    std::erase_if(ids, [&](WeightId id) { return offers_.named(id) != nullptr; });
    return ids;
  }

  Plan& plan_;
  const Target& source_;
  const MaterializeOptions& options_;
  LogicalWeights logical_;
  Faults faults_;
  NameMatcher matcher_;
  Offers offers_;
  std::map<Fate, std::vector<WeightId>> by_fate_;
  std::vector<WeightId> overwritten_;  // Had values, and takes a source's.
  bool keeps_to_version_ = true;
};

}  // namespace

void plan_fill(Operation& operation, Plan& plan, const MaterializeOptions& options) {
  plan.policy = {.saturate = options.saturate, .refuse_infinity = options.strict};
  Filler(operation, plan, options).fill();
}

}  // namespace pt2kit
