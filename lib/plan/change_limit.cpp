#include "lib/plan/change_limit.h"

#include <algorithm>
#include <cmath>

#include "formats/io/buffer.h"
#include "formats/support/text.h"
#include "lib/logical/weight_spans.h"
#include "lib/plan/planned_values.h"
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

/// For what no sink makes as a tensor of its own. It runs the edits again.
ChangeMeter::Reading measure_change(const Tensor& before, const Tensor& after, const std::vector<Range>& ranges,
                                    const Job& job) {
  std::vector<Range> pieces;
  for (const Range range : ranges) std::ranges::copy(cut(range, 4 * kChunkElements), std::back_inserter(pieces));
  ChangeMeter meter;
  job.for_each(pieces.size(), [&](size_t index) {
    const Range piece = pieces[index];
    const Buffer old(bytes_of(piece.count, before.dtype));
    const Buffer values(old.size());
    before.read(piece, old.data());
    after.read(piece, values.data());
    meter.add(piece.first, {distance_between(before.dtype, old.data(), values.data(), static_cast<size_t>(piece.count)),
                            piece.count});
  });
  return meter.total();
}

Range held_of(const Plan& plan, WeightId id) {
  const Home& home = plan.source().at(id).homes[0];
  const Range all{0, home.layout.count()};
  return plan.held.contains(home.storage) ? intersect(plan.held.at(home.storage), all) : all;
}

/// Whether it means nothing without the other parts of a quantized weight.
bool is_encoded(const QuantizedIndex& quantized, WeightId id) {
  const QuantizedIndex::Entry* holder = quantized.holder_of(id);
  if (holder == nullptr) return false;
  const auto part = static_cast<size_t>(std::ranges::find(holder->parts, id) - holder->parts.begin());
  return holder->weight->parts.at(part).role != QuantizedPart::Role::floats;
}

/// The weights that no edit names, and that share some but not all of their bytes with one that an edit does.
std::set<WeightId> overlapped_weights(const Plan& plan) {
  const Target& target = plan.source();
  std::set<WeightId> edited;
  for (const Change& change : plan.changes) {
    if (!target.at(change.id).homes.empty()) edited.insert(change.id);
  }
  const WeightSpans spans(target, {edited.begin(), edited.end()});
  std::set<WeightId> overlapped;
  for (const WeightId id : target.tensor_ids(plan.models)) {
    const auto other = target.at(id).homes.empty() || edited.contains(id) ? std::nullopt : spans.overlapping(id);
    if (other && !target.values_of(target.at(id).homes[0]).is_alias_of(target.values_of(target.at(*other).homes[0])))
      overlapped.insert(id);
  }
  return overlapped;
}

std::vector<Movement> movements_in(const Plan& plan, const QuantizedIndex& quantized,
                                   const std::map<WeightId, std::shared_ptr<ChangeMeter>>& meters, const Job& job,
                                   Faults& faults) {
  const Target& target = plan.source();
  std::vector<Movement> movements;
  for (const auto& [id, meter] : meters) {
    movements.push_back({.name = target.label_of(id),
                         .reading = meter->total(),
                         .before = target.values_of(target.at(id).homes[0]),
                         .held = held_of(plan, id)});
  }
  const std::set<WeightId> overlapped = overlapped_weights(plan);
  PlannedValues planned(plan);
  for (const WeightId id : overlapped) {
    if (is_encoded(quantized, id)) continue;
    const Tensor before = target.values_of(target.at(id).homes[0]);
    const Range held = held_of(plan, id);
    movements.push_back({.name = target.label_of(id),
                         .reading = measure_change(before, planned.of(id), {held}, job),
                         .before = before,
                         .held = held});
  }
  const QuantizedChanges changes(plan, overlapped);
  for (const QuantizedIndex::Entry& entry : quantized.entries()) {
    if (!changes.reach(entry)) continue;
    const std::string name = quantized.target().label_of(entry.floats);
    if (const std::optional<Tensor> values = entry.weight->values) {
      const Tensor& before = *values;
      const Range held = changes.held_values(entry);
      const Tensor after = entry.weight->decode(planned_codes(plan, planned, entry));
      std::vector<Range> reached = changes.values_reached(entry);
      for (Range& range : reached) range = intersect(range, held);
      movements.push_back(
          {.name = name, .reading = measure_change(before, after, reached, job), .before = before, .held = held});
    } else {
      faults.add("{}: it is {}, so its values are unknown and their change cannot be measured", name,
                 entry.weight->scheme);
    }
  }
  return movements;
}

/// Takes out those that were all zeros.
void note_exempt(std::vector<Movement>& movements, std::vector<std::string>& notes) {
  std::vector<std::string> names;
  std::erase_if(movements, [&](const Movement& movement) {
    const Distance& distance = movement.reading.distance;
    if (distance.squared_old == 0 && distance.squared_change != 0) names.push_back(movement.name);
    return distance.squared_old == 0;
  });
  if (!names.empty()) notes.push_back("--max-change does not judge what was all zeros: " + first_few(std::move(names)));
}

}  // namespace

ChangeLimit::ChangeLimit(Plan& plan) : plan_(plan) {
  if (!plan.policy.max_change) return;
  if (!(*plan.policy.max_change >= 0)) fail_usage("--max-change must not be negative");
  const QuantizedIndex& quantized = quantized_.emplace(plan.source());
  for (Change& change : plan.changes) {
    const Weight& weight = plan.source().at(change.id);
    // A batch norm's count of steps may well double, and no answer depends on it.
    if (is_encoded(quantized, change.id) || weight.homes.empty() || leaf_name(weight.name) == "num_batches_tracked")
      continue;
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
  std::vector<Movement> movements = movements_in(plan_, *quantized_, meters_, job, faults);
  for (Movement& movement : movements) count_old_values(movement, limit, job);
  note_exempt(movements, plan_.report.notes);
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
