#include "lib/checks/value_rules.h"

#include "formats/io/buffer.h"
#include "formats/numeric/cast.h"
#include "formats/support/text.h"
#include "lib/logical/find_quantized.h"

namespace pt2kit {
namespace {

/// An observer of torch.ao begins with the widest range, which is no fault.
bool is_running_extreme(const std::string& name) {
  return is_word_of("min_val max_val min_vals max_vals", leaf_name(name));
}

StoredValues stored(std::string label, Tensor values, Infinities allowed, std::string_view holds = "it holds") {
  const DType dtype = values.dtype;
  return {{.label = std::move(label), .source = {}, .from = dtype, .to = dtype, .allowed = allowed, .holds = holds},
          std::move(values)};
}

/// Adds the scales of a model's quantized weights, and lists the stored tensors that hold those scales.
void add_scales(const Target& target, size_t model, std::vector<StoredValues>& tensors,
                std::set<std::string>& covered) {
  const std::string prefix = target.models.size() > 1 ? target.models[model].name + ":" : "";
  for (const auto& weight : find_quantized(target, model)) {
    if (!weight->values) continue;
    // The scales of a table lie inside its rows.
    const Codes codes = weight->stored_codes();
    std::optional<Tensor> scales = codes.scales;
    if (scales && scales->dtype == DType::uint8) scales->dtype = DType::float8_e8m0fnu;  // MX stores exponents.
    if (codes.global_scale) {
      const auto reach = [weight, scale = *codes.global_scale] {
        return weight->codec->peak_for(static_cast<float>(numbers_of(scale).at(0)));
      };
      tensors.push_back(
          stored(prefix + weight->name, computed_scalar(reach), Infinities::none, "its global scale gives"));
    }
    tensors.push_back(stored(prefix + weight->name, scales.value_or(*weight->values), Infinities::none,
                             scales ? "its scales hold" : "its values hold"));
    if (const QuantizedPart* part = weight->part(QuantizedPart::Role::scales)) covered.insert(prefix + part->name);
  }
}

}  // namespace

Infinities allowed_infinities(const std::string& name) {
  if (is_running_extreme(name)) return Infinities::any;
  const bool is_parameter =
      matches_any({"weight", "bias", "*_weight", "weight_[ih][hr]*", "*weight_scale*"}, std::string(leaf_name(name)));
  return is_parameter ? Infinities::none : Infinities::negative;
}

Infinities allowed_infinities(const Target& target, WeightId id) {
  const Weight& weight = target.at(id);
  if (target.is_checkpoint) return allowed_infinities(weight.name);
  if (weight.kind == WeightKind::parameter) return Infinities::none;
  // A constant is a tensor that the model's code writes out, such as the bound of a clamp.
  return weight.kind == WeightKind::constant || is_running_extreme(weight.name) ? Infinities::any
                                                                                : Infinities::negative;
}

std::string forbidden_values(const MetValues& met) {
  const uint64_t infinite = met.allowed == Infinities::none       ? met.tally.infinite
                            : met.allowed == Infinities::negative ? met.tally.positive_infinite
                                                                  : 0;
  std::vector<std::string> kinds;
  if (met.tally.nan > 0) kinds.push_back(counted(met.tally.nan, "NaN"));
  if (infinite > 0) kinds.push_back(counted(infinite, "infinite value"));
  return join(kinds, " and ");
}

void judge_values(const MetValues& met, const ValueRules& rules, Faults& faults, ChangeReport& report) {
  const auto values = [&](uint64_t count) {
    return fmt::format("{} in {}", counted(count, fmt::format("{} value", name_of(met.from))), met.source);
  };
  if (met.tally.overflow > 0 && !rules.saturate) {
    faults.add("{}: {} would overflow {}", met.label, values(met.tally.overflow), name_of(met.to));
    faults.advise("--saturate clamps them to the largest finite value.");
  }
  if (met.tally.inexact > 0)
    faults.add("{}: {} cannot be held exactly in {}", met.label, values(met.tally.inexact), name_of(met.to));

  const std::string forbidden = forbidden_values(met);
  if (forbidden.empty()) return;
  const std::string verb =
      met.source.empty() ? std::string(met.holds) : met.source + (rules.allow_nan ? " brings in" : " would bring in");
  const std::string problem = fmt::format("{}: {} {}", met.label, verb, forbidden);
  // The user has asked for these values, so --strict has nothing to refuse.
  if (rules.allow_nan) return (rules.strict ? report.notes : report.warnings).push_back(problem);
  faults.add("{}", problem);
  faults.advise("If the model is meant to hold such values, --allow-nan lets them in.");
}

std::vector<StoredValues> stored_floats(const Target& target, const std::vector<size_t>& models) {
  std::vector<StoredValues> tensors;
  std::set<std::string> covered;
  for (const size_t model : models) add_scales(target, model, tensors, covered);
  for (const WeightId id : target.tensor_ids(models)) {
    const Weight& weight = target.at(id);
    if (weight.views.empty() || !is_floating(component_of(weight.views[0].dtype)) ||
        covered.contains(target.label_of(id)))
      continue;
    const StorageView& view = weight.views[0];
    tensors.push_back(stored(target.label_of(id), target.values_of(view).permuted(view.layout.storage_order()),
                             allowed_infinities(target, id)));
  }
  return tensors;
}

void count_non_finite(std::vector<StoredValues>& tensors, Job& job) {
  struct Task {
    size_t tensor;
    Range range;
    CastTally met = {};
  };
  std::vector<Task> tasks;
  for (size_t i = 0; i < tensors.size(); ++i) {
    for (const Range range : cut({0, tensors[i].values.count()}, 16 * kChunkElements)) tasks.push_back({i, range});
    job.expect(tensors[i].values.byte_count());
  }
  job.for_each(tasks.size(), [&](size_t index) {
    const Tensor& values = tensors[tasks[index].tensor].values;
    const Buffer block(128 << 10);
    for (const Range range : cut(tasks[index].range, static_cast<int64_t>(block.size() / size_of(values.dtype))))
      read_as(values, range, values.dtype, block.data(), tasks[index].met);
    job.advance(bytes_of(tasks[index].range.count, values.dtype));
  });
  for (const Task& task : tasks) tensors[task.tensor].met.tally.merge(task.met);
}

}  // namespace pt2kit
