#include "lib/checks/adapter_rounding.h"

#include <algorithm>

#include "formats/numeric/cast.h"
#include "formats/support/text.h"
#include "lib/plan/planned_values.h"

namespace pt2kit {
namespace {

/// The two sums of the projection of what the weights moved by onto what the adapter adds. Their ratio is 1 if all of
/// the adapter is kept, whatever noise the rounding adds.
struct Projection {
  double kept = 0;
  double intended = 0;

  double share() const { return intended > 0 ? kept / intended : 1; }
};

std::vector<float> first_floats(const Tensor& values) {
  std::vector<float> floats(static_cast<size_t>(std::min(values.count(), kChunkElements)));
  CastTally ignored;
  read_as(values, {0, std::ssize(floats)}, DType::float32, reinterpret_cast<std::byte*>(floats.data()), ignored);
  return floats;
}

const QuantizedIndex::Entry& entry_of(const Plan& plan, const AdapterSum& sum) {
  return *std::ranges::find(plan.logical().quantized().entries(), sum.id, &QuantizedIndex::Entry::floats);
}

/// The values that a weight has in a plan, decoded if it is quantized.
Tensor values_in(const Plan& plan, PlannedValues& planned, const AdapterSum& sum) {
  if (sum.outcome != nullptr) return planned.of(sum.id);
  const QuantizedIndex::Entry& entry = entry_of(plan, sum);
  return entry.weight->decode(planned_codes(plan, planned, entry));
}

Projection project(const Tensor& before, const Tensor& after, const Edit& exact) {
  const std::vector<float> old = first_floats(before);
  const std::vector<float> merged = first_floats(after);
  std::vector<float> product(old.size());
  EditTally ignored;
  exact.apply({0, std::ssize(product)}, reinterpret_cast<std::byte*>(product.data()), ignored);
  Projection projection;
  for (size_t i = 0; i < old.size(); ++i) {
    projection.kept += (double{merged[i]} - old[i]) * product[i];
    projection.intended += double{product[i]} * product[i];
  }
  return projection;
}

/// Rounding erases the smallest changes first. So a merge into floats that moves half of a weight's values keeps most
/// of the product, and nothing need be read again.
bool may_be_erased(const Plan& plan, const AdapterSum& sum) {
  const auto count = static_cast<uint64_t>(plan.logical().target().at(sum.id).meta.layout.count());
  return sum.outcome == nullptr || 2 * sum.outcome->tally().erased > count;
}

bool is_held_whole(const Plan& plan, const AdapterSum& sum) {
  if (sum.outcome != nullptr) return !plan.source().is_sliced(sum.id);
  return std::ranges::none_of(entry_of(plan, sum).parts, [&](WeightId part) { return plan.source().is_sliced(part); });
}

/// Judges one adapter by the first chunk of some of its weights, spread over the model.
void judge_adapter(const Plan& plan, const std::vector<const AdapterSum*>& sums, Faults& faults) {
  constexpr size_t kMostSampled = 32;
  constexpr double kLeastShare = 0.5;
  if (std::ranges::none_of(sums, [&](const AdapterSum* sum) { return may_be_erased(plan, *sum); })) return;

  PlannedValues before(plan, PlannedValues::Tallies::ignored, sums[0]->pass);
  PlannedValues after(plan, PlannedValues::Tallies::ignored, sums[0]->pass + 1);
  Projection total;
  std::vector<std::string> erased;
  for (size_t i = 0; i < sums.size(); i += divide_up(sums.size(), kMostSampled)) {
    const AdapterSum& sum = *sums[i];
    const Projection own = project(values_in(plan, before, sum), values_in(plan, after, sum), *sum.exact);
    total = {total.kept + own.kept, total.intended + own.intended};
    if (own.share() < kLeastShare) erased.push_back(plan.logical().target().label_of(sum.id));
  }
  if (!(total.share() < kLeastShare)) return;
  faults.add(
      {Check::erased_adapter,
       fmt::format("{}: the adapter is too small for the stored values, and rounding would keep only {:.0f}% of it",
                   first_few(std::move(erased)), 100 * std::max(total.share(), 0.0)),
       "Serve the adapter unmerged, or merge it into a model of a wider dtype. A quantized model may take the merged "
       "floats."});
}

}  // namespace

void judge_adapter_rounding(const Plan& plan, Faults& faults) {
  if (faults.allows(Check::erased_adapter)) return;
  std::map<size_t, std::vector<const AdapterSum*>> by_pass;
  for (const AdapterSum& sum : plan.adapter_sums) {
    if (is_held_whole(plan, sum)) by_pass[sum.pass].push_back(&sum);
  }
  for (const auto& [pass, sums] : by_pass) judge_adapter(plan, sums, faults);
}

}  // namespace pt2kit
