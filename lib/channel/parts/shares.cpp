#include "lib/channel/parts/shares.h"

#include <unordered_map>

#include "lib/pack/packing.h"

namespace pt2kit {
namespace {

void add_plain_shares(const std::string& name, const ValueReader& values, Outcome* outcome, WeightId id,
                      std::vector<Share>& shares) {
  const Tensor& source = values.source;
  for (const Region& region : held_regions(source))
    shares.push_back(
        {{name, source.shape, region}, {source.box(region.origin, region.shape), values.dtype}, outcome, id});
}

/// The blocks of a weight that a region has. Refuses a region that has a block only in part.
Region blocks_in(const Region& region, const Shape& shape, const Shape& block) {
  Region blocks{region.origin, BlockGrid::counts_of(region.shape, block)};
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    const int64_t end = region.origin[axis] + region.shape[axis];
    if (region.origin[axis] % block[axis] != 0 || (end % block[axis] != 0 && end != shape[axis]))
      refuse("one scale covers a block of {} values, and this rank's slice of {} has only a part of such a block",
             shape_text(block), region.text());
    blocks.origin[axis] /= block[axis];
  }
  return blocks;
}

class ShareFinder {
 public:
  ShareFinder(const Plan& plan, const StoredTensors& tensors)
      : plan_(plan), target_(plan.source()), tensors_(tensors) {}

  std::vector<Share> run() {
    std::map<WeightId, std::vector<const Change*>> by_tensor;
    for (const Change& change : plan_.changes) {
      if (change.elements > 0) by_tensor[tensors_.first_of(change.id)].push_back(&change);
    }
    for (const WeightId id : weights_to_pack(plan_)) {
      if (!by_tensor.contains(tensors_.first_of(id))) add_overlap_fault(id);
    }
    for (const auto& [id, changes] : by_tensor) {
      try {
        add_tensor(id, changes);
      } catch (const Error& error) {
        faults_.add_error(target_.label_of(id), error);
      }
    }
    faults_.refuse_if_any(fmt::format("cannot publish these slices to {}", target_.name));
    return std::move(shares_);
  }

 private:
  void add_overlap_fault(WeightId id) {
    faults_.add("{}: it shares some of its storage with another weight, so it is not published in parts",
                target_.label_of(id));
    faults_.advise("Publish the whole weights from one process, and wait for that.");
  }

  static const Tensor& source_of(const Change& change) {
    if (const ValueReader* const values = change.edit->replacement()) return values->source;
    if (!change.quantization || !change.quantization->codec) refuse("a part takes only whole tensors");
    return change.quantization->floats;
  }

  void add_tensor(WeightId id, const std::vector<const Change*>& changes) {
    const Change& change = *changes[0];
    if (change.window || overlaps_another(id)) return add_overlap_fault(id);
    for (const Change* other : std::span(changes).subspan(1)) {
      check_agree(change, *other);
      other->outcome->defer_to(change.outcome.get());
    }
    if (const ValueReader* const values = change.edit->replacement())
      return add_plain_shares(target_.label_of(id), *values, change.outcome.get(), id, shares_);
    for (const Region& region : held_regions(source_of(change))) add_encoded(id, change, region);
  }

  bool overlaps_another(WeightId id) {
    const StorageView& view = target_.at(id).views[0];
    const Range own{static_cast<int64_t>(bytes_of(view.layout.offset, view.dtype)),
                    static_cast<int64_t>(bytes_of(view.layout.extent() - view.layout.offset, view.dtype))};
    std::vector<Range>& taken = spans_[view.storage];
    const bool overlaps = std::ranges::any_of(taken, [&](Range other) { return intersect(own, other).count > 0; });
    taken.push_back(own);
    return overlaps || view.layout.may_overlap_itself();
  }

  void check_agree(const Change& first, const Change& other) const {
    const Tensor& ours = source_of(first);
    const Tensor& theirs = source_of(other);
    const auto is_equal = [&](const Region& region) {
      return ours.box(region.origin, region.shape).has_values_of(theirs.box(region.origin, region.shape));
    };
    const std::vector<Region> held = held_regions(ours);
    if (held != held_regions(theirs) || !std::ranges::all_of(held, is_equal))
      refuse("it is tied to {}, and the source gives the two different values or slices", target_.label_of(other.id));
  }

  /// Encodes one region of a weight's floats as if it were a weight of its own.
  void add_encoded(WeightId id, const Change& change, const Region& region) {
    const Quantization& quantization = *change.quantization;
    const QuantizedWeight& weight = *quantization.weight;
    blocks_in(region, weight.shape, quantization.codec->block(weight.shape));  // This refuses a part of a block.
    const auto [encoded, is_new] = encoded_.try_emplace({&quantization, region});
    if (is_new)
      encoded->second =
          quantization.codec->encode(quantization.unquantized(quantization.floats.box(region.origin, region.shape)));

    const std::vector<WeightId>& ids = plan_.logical().quantized().holder_of(change.id)->parts;
    const QuantizedPart& part = weight.parts.at(static_cast<size_t>(std::ranges::find(ids, change.id) - ids.begin()));
    const Tensor values = values_for(weight, part, encoded->second);
    ShareKey key{target_.label_of(id), part.values.shape, Region::all_of(part.values.shape)};
    if (part.is_of_whole()) {
      if (region.origin != Shape(region.origin.size())) return;  // The rank with the first value gives such a part.
    } else {
      const Shape box = quantization.codec->values_per_element(part.coded_as(), weight.shape);
      key.region = {blocks_in(region, weight.shape, box).origin, values.shape};
      if (part.role != QuantizedPart::Role::codes) key.whole = BlockGrid::counts_of(weight.shape, box);
    }
    shares_.push_back({key, {values, part.values.dtype}, change.outcome.get(), id, quantization.global_scale});
  }

  const Plan& plan_;
  const Target& target_;
  const StoredTensors& tensors_;
  std::map<size_t, std::vector<Range>> spans_;  // The bytes of each storage that the changed tensors have.
  std::map<std::pair<const Quantization*, Region>, Codes> encoded_;
  std::vector<Share> shares_;
  Faults faults_;
};

}  // namespace

StoredTensors::StoredTensors(const Target& target) {
  std::unordered_map<std::string, WeightId> by_values;
  for (const WeightId id : target.tensor_ids(target.select_models({}))) {
    const Weight& weight = target.at(id);
    if (weight.views.empty() || weight.byte_count() == 0) continue;
    const auto [first, is_new] = by_values.emplace(target.values_of(weight.views[0]).alias_key(), id);
    first_.emplace(id, first->second);
    std::vector<std::string>& tied = tied_[first->second];
    if (!is_new) tied.push_back(target.label_of(id));
  }
}

std::vector<Share> shares_of(const Plan& plan, const StoredTensors& tensors) {
  return ShareFinder(plan, tensors).run();
}

std::vector<Share> shares_of(const std::vector<OutputTensor>& tensors) {
  std::vector<Share> shares;
  for (const OutputTensor& tensor : tensors)
    add_plain_shares(tensor.name, {tensor.values, tensor.dtype}, tensor.outcome.get(), {}, shares);
  return shares;
}

}  // namespace pt2kit
