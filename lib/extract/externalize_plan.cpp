#include "lib/extract/externalize_plan.h"

#include "formats/support/text.h"

namespace pt2kit {
namespace {

bool can_move(const Weight& weight, const ExternalizeOptions& options) {
  return !weight.views.empty() && weight.wrapper.empty() && weight.byte_count() > 0 &&
         (!weight.is_placeholder() || !options.to.empty());
}

/// The storages of the weights that the options choose.
std::set<size_t> choose_storages(Plan& plan, const ExternalizeOptions& options) {
  constexpr uint64_t kDefaultMinBytes = uint64_t{16} << 20;
  const uint64_t min_bytes = options.min_bytes.value_or(options.match.empty() ? kDefaultMinBytes : UINT64_MAX);
  const Target& target = plan.source();
  if (target.has_compiled_code(plan.models))
    refuse("{}: compiled code cannot give up its weights; choose another model with --model", target.name);
  std::set<size_t> storages;
  std::vector<std::string> unmatched = options.match;
  uint64_t largest = 0;
  for (const WeightId id : target.tensor_ids(plan.models)) {
    const Weight& weight = target.at(id);
    if (can_move(weight, options)) largest = std::max(largest, weight.byte_count());
    const std::string& model = target.models[id.model].name;
    std::erase_if(unmatched, [&](const std::string& glob) { return matches_weight({glob}, model, weight.name); });
    if (weight.byte_count() < min_bytes && !matches_weight(options.match, model, weight.name)) continue;
    if (can_move(weight, options)) storages.insert(weight.views[0].storage);
    if (!weight.meta.opaque.empty() || !weight.wrapper.empty())
      plan.report.warnings.push_back(
          fmt::format("{} stays: it is {}", target.label_of(id),
                      weight.wrapper.empty() ? weight.meta.opaque : "part of a tensor subclass"));
  }
  if (largest == 0) refuse("{}: no tensor to move: all are placeholders, xl weights or tensor subclasses", target.name);
  if (storages.empty()) {
    refuse(
        "{}: no tensor to move: none that has values in the archive matches --match or reaches --min-size; the largest "
        "has {} bytes",
        target.name, largest);
  }
  for (const std::string& glob : unmatched)
    plan.report.warnings.push_back(fmt::format("--match {} matches no tensor", glob));
  return storages;
}

/// safetensors holds no views, so two tensors of one storage come back apart. A tie comes back as one tensor, unless
/// the graph writes it.
void check_may_come_apart(Plan& plan, WeightId a, WeightId b, Faults& faults) {
  const Target& target = plan.source();
  const std::string names = fmt::format("{} and {}", target.label_of(a), target.label_of(b));
  if (plan.logical().use_of(a) == Use::written || plan.logical().use_of(b) == Use::written) {
    faults.add({Check::split_views, names + ": they share storage that the graph writes, and would come back apart",
                "Leave out --to, since xl weights keep views."});
  } else if (!target.at(a).views[0].layout.same_view(target.at(b).views[0].layout)) {
    plan.report.warnings.push_back(names +
                                   " will no longer share storage, since safetensors holds no views; xl weights do");
  }
}

void make_placeholder(Plan& plan, WeightId id) {
  Weight& weight = plan.reshape().at(id);
  weight.content = Weight::Content::placeholder;
  weight.meta.device = {"meta"};
  plan.restructured.insert(id.model);
  plan.emptied.insert(id);
  plan.report.changes.push_back({.model = plan.source().models[id.model].name,
                                 .name = weight.name,
                                 .source = plan.source().name,
                                 .source_name = weight.name,
                                 .form = name_of(Form::whole),
                                 .from = weight.meta.dtype_name(),
                                 .to = weight.meta.dtype_name(),
                                 .elements = static_cast<uint64_t>(weight.meta.layout.count())});
}

}  // namespace

std::vector<OutputTensor> plan_externalize(Plan& plan, const ExternalizeOptions& options) {
  const Target& target = plan.source();
  const std::set<size_t> storages = choose_storages(plan, options);
  std::vector<OutputTensor> leaving;
  std::map<size_t, WeightId> first_users;
  Faults faults(options.allow);
  for (const WeightId id : target.tensor_ids(plan.models)) {
    const Weight& weight = target.at(id);
    if (!can_move(weight, options) || !storages.contains(weight.views[0].storage)) continue;
    make_placeholder(plan, id);
    if (options.to.empty()) continue;
    const StorageView& view = weight.views[0];
    leaving.push_back({target.label_of(id), target.values_of(view), view.dtype});
    plan.reshape().at(id).views.clear();
    const auto [first, is_first] = first_users.emplace(view.storage, id);
    if (!is_first) check_may_come_apart(plan, first->second, id, faults);
  }
  faults.refuse_if_any(fmt::format("cannot move these tensors of {} to {}", target.name, options.to.string()));
  return leaving;
}

}  // namespace pt2kit
