#include "lib/plan/change_limit.h"

#include <algorithm>
#include <cmath>

#include "formats/io/buffer.h"
#include "formats/support/text.h"
#include "lib/plan/quantized_change.h"

namespace pt2kit {
namespace {

/// How far one tensor moved, and the old values that it is measured against.
struct Movement {
  std::string name;
  ChangeMeter::Reading reading;
  Tensor before;
  Range held;
  bool is_exact = false;  // Otherwise only some of the old values are counted, and the change is at most this.

  double ratio() const {
    const Distance& distance = reading.distance;
    return distance.squared_change == 0 ? 0 : std::sqrt(distance.squared_change / distance.squared_old);
  }
};

/// A sparse delta meets few of the old values. More are read only until they are enough to pass the limit.
void count_old_values(Movement& movement, double limit, const Job& job) {
  const std::vector<Range> chunks = movement.reading.elements < movement.held.count && !(movement.ratio() <= limit)
                                        ? cut(movement.held, kChunkElements)
                                        : std::vector<Range>();
  double& known = movement.reading.distance.squared_old;
  double squares = 0;
  size_t done = 0;
  while (done < chunks.size() && !(movement.ratio() <= limit)) {
    std::vector<double> batch(std::min<size_t>(chunks.size() - done, size_t{8} * job.threads()));
    job.for_each(batch.size(), [&](size_t i) {
      const Range chunk = chunks[done + i];
      const Buffer values(bytes_of(chunk.count, movement.before.dtype));
      movement.before.read(chunk, values.data());
      batch[i] = distance_between(movement.before.dtype, values.data(), values.data(), static_cast<size_t>(chunk.count))
                     .squared_old;
    });
    for (const double sum : batch) squares += sum;
    known = std::max(known, squares);
    done += batch.size();
  }
  movement.is_exact = movement.reading.elements >= movement.held.count || (done > 0 && done == chunks.size());
}

Range held_of(const Plan& plan, WeightId id) {
  const Home& home = plan.source().at(id).homes[0];
  const Range all{0, home.layout.count()};
  return plan.held.contains(home.storage) ? intersect(plan.held.at(home.storage), all) : all;
}

}  // namespace

ChangeLimit::ChangeLimit(Plan& plan) : plan_(plan) {
  if (!plan.policy.max_change) return;
  if (!(*plan.policy.max_change >= 0)) fail_usage("--max-change must not be negative");
  const QuantizedIndex& quantized = quantized_.emplace(plan.source());
  for (Change& change : plan.changes) {
    if (quantized.holder_of(change.id) != nullptr || plan.source().at(change.id).homes.empty()) continue;
    std::shared_ptr<ChangeMeter>& meter = meters_[change.id];
    if (!meter) meter = std::make_shared<ChangeMeter>();
    change.outcome->meter = meter;
  }
}

void ChangeLimit::judge(const Job& job) const {
  if (!plan_.policy.max_change || !quantized_) return;
  const double limit = *plan_.policy.max_change;
  const Target& target = plan_.source();
  Faults faults;
  std::vector<Movement> movements;
  for (const auto& [id, meter] : meters_) {
    movements.push_back({.name = target.label_of(id),
                         .reading = meter->total(),
                         .before = target.values_of(target.at(id).homes[0]),
                         .held = held_of(plan_, id)});
  }
  QuantizedChanges changes(plan_);
  for (const QuantizedIndex::Entry& entry : quantized_->entries()) {
    if (!changes.reach(entry)) continue;
    const std::string name = quantized_->target().label_of(entry.floats);
    if (const std::optional<Tensor>& before = entry.weight->values) {
      const Range held = changes.held_values(entry);
      movements.push_back(
          {.name = name, .reading = changes.measure(entry, held, job), .before = *before, .held = held});
    } else {
      faults.add("{}: it is {}, so its values are unknown and their change cannot be measured", name,
                 entry.weight->scheme);
    }
  }

  for (Movement& movement : movements) count_old_values(movement, limit, job);
  std::erase_if(movements, [](const Movement& movement) { return movement.reading.distance.squared_old == 0; });
  std::ranges::stable_sort(movements, std::greater<>(), [](const Movement& movement) {
    return std::isnan(movement.ratio()) ? INFINITY : movement.ratio();
  });
  for (const Movement& movement : movements) {
    if (movement.ratio() <= limit) break;
    faults.add("{}: {}", movement.name,
               std::isfinite(movement.ratio()) ? fmt::format("its relative change is {:.3g}", movement.ratio())
                                               : "its new values are not all finite");
  }
  faults.advise(
      "That is the norm of the change over the norm of the old values. 'pt2 run --against' shows what it does to the "
      "answers.");
  faults.refuse_if_any(fmt::format("refusing to move {} by more than --max-change {}", target.name, limit));
  if (!movements.empty() && movements[0].ratio() > 0)
    plan_.report.notes.push_back(fmt::format("the largest relative change is {}{:.3g}, in {}",
                                             movements[0].is_exact ? "" : "at most ", movements[0].ratio(),
                                             movements[0].name));
}

}  // namespace pt2kit
