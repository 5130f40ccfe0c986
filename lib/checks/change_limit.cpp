#include "lib/checks/change_limit.h"

#include <algorithm>
#include <cmath>

#include "formats/io/buffer.h"
#include "formats/support/text.h"
#include "lib/checks/quantized_change.h"
#include "lib/logical/weight_spans.h"
#include "lib/plan/planned_values.h"

namespace pt2kit {
namespace {

/// How far one tensor moved, and the old values that it is measured against.
struct Movement {
  Movement(std::string label, const ChangeMeter::Reading& reading, Tensor old, const std::vector<Range>& held,
           const std::optional<std::vector<Range>>& rows)
      : name(std::move(label)),
        distance(reading.distance),
        before(std::move(old)),
        judged(rows ? intersect(*rows, held) : held) {
    const int64_t count = count_in(judged);
    least_squares = least_squares_of(before.shape, count);
    is_exact = reading.elements == count;
    // A tile of a row delta also holds rows that the delta does not name.
    if (reading.elements > count) distance.squared_old = 0;
  }

  double ratio() const { return relative_change(distance, least_squares); }

  bool needs_old_values(double limit) const { return !is_exact && !(ratio() <= limit); }

  std::string name;
  std::optional<WeightId> stored;  // The weight whose stored values `before` is. Decoded values have none.
  Distance distance;
  Tensor before;
  std::vector<Range> judged;
  double least_squares = 0;
  bool is_exact = false;  // Whether all the old values are counted. If not, the true change is at most this figure.
};

/// Cuts ranges into groups of about one chunk each.
std::vector<std::vector<Range>> in_chunks(const std::vector<Range>& ranges) {
  std::vector<std::vector<Range>> groups;
  int64_t filled = kChunkElements;
  for (const Range range : ranges) {
    for (const Range part : cut(range, kChunkElements)) {
      if (filled >= kChunkElements) {
        groups.emplace_back();
        filled = 0;
      }
      groups.back().push_back(part);
      filled += part.count;
    }
  }
  return groups;
}

double sum_of_squares(const Tensor& tensor, const std::vector<Range>& ranges) {
  const int64_t count = count_in(ranges);
  const Buffer values(bytes_of(count, tensor.dtype));
  std::byte* next = values.data();
  for (const Range range : ranges) tensor.read(range, std::exchange(next, next + bytes_of(range.count, tensor.dtype)));
  return distance_between(tensor.dtype, values.data(), values.data(), static_cast<size_t>(count)).squared_old;
}

/// A sparse delta meets few of the old values. More old values are read only until the change is shown to be within the
/// limit.
void count_old_values(Movement& movement, double limit, const Job& job) {
  if (!movement.needs_old_values(limit)) return;
  const std::vector<std::vector<Range>> chunks = in_chunks(movement.judged);
  double squares = 0;
  size_t done = 0;
  while (done < chunks.size() && !(movement.ratio() <= limit)) {
    std::vector<double> batch(std::min<size_t>(chunks.size() - done, size_t{8} * job.threads()));
    job.for_each(batch.size(), [&](size_t i) { batch[i] = sum_of_squares(movement.before, chunks[done + i]); });
    for (const double sum : batch) squares += sum;
    movement.distance.squared_old = std::max(movement.distance.squared_old, squares);
    done += batch.size();
  }
  movement.is_exact = done == chunks.size();
}

/// A GPU sums all the old values sooner than some of them could be read back.
void count_old_values_on_gpus(std::vector<Movement>& movements, double limit, const Plan& plan) {
  std::vector<Movement*> asking;
  std::vector<OldSquares> questions;
  for (Movement& movement : movements) {
    if (!movement.stored || !movement.needs_old_values(limit)) continue;
    asking.push_back(&movement);
    questions.push_back({*movement.stored, movement.judged});
  }
  plan.sum_old_squares(questions);
  for (size_t i = 0; i < questions.size(); ++i) {
    asking[i]->is_exact = questions[i].sum.has_value();
    asking[i]->distance.squared_old = questions[i].sum.value_or(asking[i]->distance.squared_old);
  }
}

/// The rows that row deltas name, for each weight that nothing else changes.
std::map<WeightId, std::optional<std::vector<Range>>> named_rows(const Plan& plan) {
  std::map<WeightId, std::optional<std::vector<Range>>> rows;
  for (const Change& change : plan.changes) {
    std::optional<std::vector<Range>>& named = rows.try_emplace(change.id, std::vector<Range>()).first->second;
    const auto own = change.form == Form::rows && !change.quantization ? change.edit->touched(0) : std::nullopt;
    if (!own || !named) {
      named.reset();
      continue;
    }
    named->insert(named->end(), own->begin(), own->end());
    named = joined(std::move(*named));
  }
  return rows;
}

/// Whether a weight means nothing without the other parts of a quantized weight.
bool is_encoded(const QuantizedIndex& quantized, WeightId id) {
  const QuantizedIndex::Entry* holder = quantized.holder_of(id);
  if (holder == nullptr) return false;
  const auto part = static_cast<size_t>(std::ranges::find(holder->parts, id) - holder->parts.begin());
  return holder->weight->parts.at(part).role != QuantizedPart::Role::floats;
}

/// The weights that no edit names, and that share some but not all of their bytes with an edited weight.
std::set<WeightId> overlapped_weights(const Plan& plan) {
  const Target& target = plan.source();
  std::set<WeightId> edited;
  for (const Change& change : plan.changes) {
    if (!target.at(change.id).views.empty()) edited.insert(change.id);
  }
  const WeightSpans spans(target, {edited.begin(), edited.end()});
  std::set<WeightId> overlapped;
  for (const WeightId id : target.tensor_ids(plan.models)) {
    const auto other = target.at(id).views.empty() || edited.contains(id) ? std::nullopt : spans.overlapping(id);
    if (other && !target.values_of(target.at(id).views[0]).is_alias_of(target.values_of(target.at(*other).views[0])))
      overlapped.insert(id);
  }
  return overlapped;
}

std::vector<Movement> movements_in(const Plan& plan, const QuantizedIndex& quantized,
                                   const std::map<WeightId, std::shared_ptr<ChangeMeter>>& meters, const Job& job,
                                   Faults& faults) {
  const Target& target = plan.source();
  std::vector<Movement> movements;
  const auto rows = named_rows(plan);
  for (const auto& [id, meter] : meters)
    movements
        .emplace_back(target.label_of(id), meter->total(), target.values_of(target.at(id).views[0]),
                      target.held_ranges(id), rows.at(id))
        .stored = id;
  const std::set<WeightId> overlapped = overlapped_weights(plan);
  PlannedValues planned(plan);
  for (const WeightId id : overlapped) {
    if (is_encoded(quantized, id)) continue;
    const Tensor before = target.values_of(target.at(id).views[0]);
    const std::vector<Range> held = target.held_ranges(id);
    movements.emplace_back(target.label_of(id), measure_change(before, planned.of(id), held, job), before, held,
                           std::nullopt);
  }
  const QuantizedChanges changes(plan, overlapped);
  for (const QuantizedIndex::Entry& entry : quantized.entries()) {
    if (!changes.reach(entry)) continue;
    const std::string name = quantized.target().label_of(entry.floats);
    if (const std::optional<Tensor> values = entry.weight->values) {
      const Tensor& before = *values;
      const std::vector held{held_values(plan, entry)};
      const Tensor after = entry.weight->decode(planned_codes(plan, planned, entry));
      const std::vector<Range> reached = intersect(changes.values_reached(entry), held);
      movements.emplace_back(name, measure_change(before, after, reached, job), before, held,
                             changes.named_rows(entry));
    } else {
      faults.add("{}: it is {}, so its values are unknown and their change cannot be measured", name,
                 entry.weight->scheme);
    }
  }
  return movements;
}

}  // namespace

double least_squares_of(const Shape& shape, int64_t count) {
  const double floor = shape.size() <= 1 ? 0.01 : 0.001;
  return static_cast<double>(count) * floor * floor;
}

double relative_change(const Distance& distance, double least_squares) {
  if (distance.squared_change == 0) return 0;
  return std::sqrt(distance.squared_change / std::max(distance.squared_old, least_squares));
}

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

// A batch norm's count of batches may well double, and no answer depends on it.
bool is_measured_as_stored(const Plan& plan, WeightId id) {
  const Weight& weight = plan.source().at(id);
  return !is_encoded(plan.logical().quantized(), id) && !weight.views.empty() &&
         leaf_name(weight.name) != "num_batches_tracked";
}

void refuse_excess(const Target& target, std::vector<RelativeChange> changes, double limit, Faults& faults,
                   std::vector<std::string>& notes) {
  std::ranges::stable_sort(changes, std::greater<>(), [](const RelativeChange& change) {
    return std::isnan(change.ratio) ? INFINITY : change.ratio;
  });
  for (const auto& [name, ratio, is_exact] : changes) {
    if (ratio <= limit) break;
    faults.add("{}: {}", name,
               std::isfinite(ratio) ? fmt::format("its relative change is {:.3g}", ratio)
                                    : "its new values are not all finite");
  }
  faults.advise(fmt::format("That is the norm of the change over the norm of the old values.{}",
                            target.is_checkpoint ? "" : " 'pt2 run --against' shows what it does to the answers."));
  faults.refuse_if_any(fmt::format("refusing to change {} by more than --max-change {}", target.name, limit));
  if (!changes.empty() && changes[0].ratio > 0)
    notes.push_back(fmt::format("the largest relative change is {}{:.3g}, in {}", changes[0].is_exact ? "" : "at most ",
                                changes[0].ratio, changes[0].name));
}

ChangeLimit::ChangeLimit(Plan& plan) : plan_(plan) {
  if (!plan.max_change) return;
  if (!(*plan.max_change >= 0)) fail_usage("--max-change must not be negative");
  for (Change& change : plan.changes) {
    if (!is_measured_as_stored(plan, change.id)) continue;
    std::shared_ptr<ChangeMeter>& meter = meters_[change.id];
    if (!meter) meter = std::make_shared<ChangeMeter>();
    change.outcome->meter = meter;
  }
}

void ChangeLimit::judge(const Job& job) const {
  if (!plan_.max_change) return;
  const double limit = *plan_.max_change;
  Faults faults;
  std::vector<Movement> movements = movements_in(plan_, plan_.logical().quantized(), meters_, job, faults);
  if (plan_.sum_old_squares) count_old_values_on_gpus(movements, limit, plan_);
  for (Movement& movement : movements) count_old_values(movement, limit, job);
  std::vector<RelativeChange> changes;
  for (const Movement& movement : movements) changes.push_back({movement.name, movement.ratio(), movement.is_exact});
  const auto is_within_limit = [&](const RelativeChange& change) { return change.ratio <= limit; };
  const bool passes = faults.empty() && std::ranges::all_of(changes, is_within_limit);
  if (!passes && plan_.judge_versions && plan_.judge_versions()) return;
  refuse_excess(plan_.source(), std::move(changes), limit, faults, plan_.report.notes);
}

}  // namespace pt2kit
