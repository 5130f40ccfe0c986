#include "lib/plan/fill.h"

#include "formats/support/text.h"
#include "lib/edit/replace_edit.h"
#include "lib/match/graph_ties.h"
#include "lib/match/ties.h"
#include "lib/plan/offers.h"
#include "lib/plan/unfilled.h"

namespace pt2kit {
namespace {

/// Joins the names that lie over the same elements, in the target or in a source.
void join_aliases(const Plan& plan, const Offers& offers, Ties& ties) {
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
    const auto& program = target.models[id.model].program;
    const bool may_be_written = weight.kind != WeightKind::parameter && program && program->mutates;
    if (const Offer* offer = offers.named(id); offer != nullptr && weight.is_missing() && !may_be_written)
      note(id, offer->values.tensor);
  }
}

void join_graph_ties(const Target& target, size_t model, Ties& ties) {
  std::unordered_map<std::string_view, WeightId> missing;
  for (const WeightId id : target.tensor_ids({model})) {
    if (target.at(id).is_missing()) missing.emplace(target.at(id).name, id);
  }
  if (!target.models[model].program || missing.empty()) return;
  for (const auto& [unused, read] : find_weight_use(*target.models[model].program).ties) {
    if (missing.contains(unused) && missing.contains(read)) ties.join(missing[unused], missing[read]);
  }
}

/// What becomes of one weight.
enum class Fate : uint8_t {
  kept,      // It has values, and no source has others.
  replaced,  // A source has values for it.
  adopted,   // Its xl storage becomes its own as it is.
  copied,    // A placeholder, whose values the target has in another form or under a tied name.
  unfilled,
};

class Filler {
 public:
  Filler(Operation& operation, Plan& plan, const MaterializeOptions& options)
      : plan_(plan),
        source_(plan.source()),
        options_(options),
        matcher_(source_, plan.models, options.names),
        offers_(operation, plan, matcher_, options, faults_) {}

  void fill() {
    Ties ties(matcher_, options_.names);
    check_same_shapes(ties);
    join_aliases(plan_, offers_, ties);
    for (const size_t model : plan_.models) join_graph_ties(source_, model, ties);
    for (const WeightId id : source_.tensor_ids(plan_.models)) {
      if (ties.first_of(id) == id) fill_tensor(ties.group_of(id));
    }
    if (const size_t count = by_fate_[Fate::adopted].size(); count > 0)
      plan_.report.notes.push_back(fmt::format("took {} from the xl weights, unchanged", counted(count, "tensor")));
    if (options_.strict) refuse_leftovers();
    if (!faults_.empty() || !by_fate_[Fate::unfilled].empty())
      explain_unfilled(source_, by_fate_[Fate::unfilled], offers_.spare(), unoffered(), faults_);
    faults_.refuse_if_any(fmt::format("cannot materialize {}", source_.name));
  }

 private:
  /// `names` are all the names of one tensor.
  void fill_tensor(const std::vector<WeightId>& names) {
    const std::optional<Offer> best = offers_.best_for(names);
    std::vector<WeightId> housed;
    for (const WeightId id : names) {
      const Fate fate = fate_of(source_.at(id), best);
      by_fate_[fate].push_back(id);
      if (fate == Fate::unfilled) continue;
      if (best && (fate == Fate::replaced || fate == Fate::copied)) take_values(id, *best);
      settle(id, housed);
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
    if (best.source > 0 && !weight.homes.empty()) forget_version();
    const Offer* own = offers_.named(id);
    add_change(id, own != nullptr && own->source == best.source ? *own : best);
    if (own == nullptr && best.values.name != weight.name)
      plan_.report.notes.push_back(fmt::format("{} is tied to {}", weight.name, best.values.name));
  }

  void forget_version() {
    if (const auto version = std::exchange(plan_.notes.version, std::nullopt))
      plan_.report.notes.push_back(fmt::format("the weights are no longer version {}, so none is recorded", *version));
  }

  void add_change(WeightId id, const Offer& offer) {
    const Tensor& values = offer.values.tensor;
    try {
      ValueReader reader =
          offer.rules->reader_for_change(id, offer.values.name, offer.values, source_.at(id).meta.layout.shape);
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
      if (weight.byte_count() > 0 &&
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
  Faults faults_;
  NameMatcher matcher_;
  Offers offers_;
  std::map<Fate, std::vector<WeightId>> by_fate_;
};

}  // namespace

void plan_fill(Operation& operation, Plan& plan, const MaterializeOptions& options) {
  plan.policy = {options.saturate, false};
  Filler(operation, plan, options).fill();
}

}  // namespace pt2kit
