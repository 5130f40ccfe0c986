#include "lib/channel/parts/share_copy.h"

#include "formats/io/buffer.h"
#include "formats/support/machine.h"
#include "formats/tensor/computed.h"
#include "gpu/memory_bytes.h"
#include "lib/checks/change_limit.h"
#include "lib/edit/replace_edit.h"
#include "lib/pack/packer.h"

namespace pt2kit {
namespace {

uint64_t size_of_share(const Share& share) { return bytes_of(share.key.region.count(), share.values.dtype); }

/// A share's new values in the channel's dtype. Reading them counts nothing.
Tensor new_values_of(const Share& share) {
  return computed_tensor(share.key.name, share.values.dtype, share.key.region.shape,
                         [values = share.values](Range range, std::byte* out) {
                           EditTally ignored;
                           values.read(range, out, ignored);
                         });
}

void add_movement(PartDescription::Moved& sum, const Tensor& before, const Tensor& after, const Job& job) {
  sum.distance.merge(measure_change(before, after, {{0, before.count()}}, job).distance);
  sum.least_squares += least_squares_of(before.shape, before.count());
}

using SharesByWeight = std::map<WeightId, std::vector<const Share*>>;

void measure_decoded(PartDescription::Moved& sum, const QuantizedIndex::Entry& entry, SharesByWeight& shares,
                     const ShareCopy& copy, const Job& job) {
  const QuantizedWeight& weight = *entry.weight;
  if (!weight.is_known()) refuse("{}: it is {}, so --max-change cannot measure it", weight.name, weight.scheme);
  const auto box_of = [&](const QuantizedPart& part) {
    return weight.codec->values_per_element(part.coded_as(), weight.shape);
  };
  for (size_t index = 0; index < shares[entry.parts[0]].size(); ++index) {
    const Share& codes = *shares[entry.parts[0]][index];
    Shape held = codes.key.region.shape;
    std::ranges::transform(held, box_of(weight.parts[0]), held.begin(), std::multiplies<>());
    const auto decoded = [&](bool is_new) {
      const auto read = [&](const QuantizedPart& part) {
        if (const std::shared_ptr<GlobalScale>& scale = codes.global_scale; scale && part.is_of_whole())
          return computed_scalar([=] { return is_new ? scale->value() : scale->present().value_or(1); });
        const std::vector<const Share*>& own = shares[entry.id_of(part.role)];
        const size_t place = part.is_of_whole() ? 0 : index;
        if (place >= own.size() || (!part.is_of_whole() && own[place]->key.region.count() !=
                                                               element_count(BlockGrid::counts_of(held, box_of(part)))))
          refuse("{}: this rank lacks the scales of its codes, so --max-change cannot measure it", weight.name);
        return is_new ? new_values_of(*own[place]) : copy.values_of(*own[place]);
      };
      return weight.decode(weight.codes_from(read, weight.graph_scale));
    };
    add_movement(sum, decoded(false), decoded(true), job);
  }
}

}  // namespace

ShareCopy::ShareCopy(const std::vector<Share>& shares) {
  // Wider dtypes go first, so that every share is aligned with no gaps between them.
  std::vector<const Share*> order;
  for (const Share& share : shares) order.push_back(&share);
  std::ranges::stable_sort(order, std::greater<>(), [](const Share* share) { return size_of(share->values.dtype); });
  uint64_t total = 0;
  for (const Share* share : order) offsets_.emplace(share->key, std::exchange(total, total + size_of_share(*share)));
  if (total > available_memory_bytes())
    fail_out_of_memory("a copy of this rank's slices needs {} bytes, and {} are free", total, available_memory_bytes());
  memory_ = make_host_space()->allocate(total);
  bytes_ = bytes_in_memory("the publisher's copy", nullptr, memory_, total);
}

bool ShareCopy::has_room_for(const std::vector<Share>& shares) const {
  return shares.size() == offsets_.size() &&
         std::ranges::all_of(shares, [&](const Share& share) { return offsets_.contains(share.key); });
}

Tensor ShareCopy::values_of(const Share& share) const {
  Layout layout = Layout::row_major(share.key.region.shape);
  layout.offset = static_cast<int64_t>(offsets_.at(share.key) / size_of(share.values.dtype));
  return Tensor::view(share.values.dtype, bytes_, std::move(layout));
}

void ShareCopy::write_all(const std::vector<Share>& shares, Job& job, const Reader& read) {
  std::vector<std::pair<const Share*, Range>> tasks;
  for (const Share& share : shares) {
    // Each task has whole chunks of the tensor, since a channel's deltas are applied a chunk at a time.
    const Box box = share.key.region.box_in(share.key.whole);
    for (const Range positions : cut_at_multiples(box.span(), 4 * kChunkElements))
      tasks.emplace_back(&share, box.indices_in(positions));
  }
  job.expect(bytes_->size());
  job.for_each(tasks.size(), [&](size_t i) {
    const auto& [share, indices] = tasks[i];
    if (indices.count == 0) return;
    read(*share, indices, memory_.get() + offsets_.at(share->key) + bytes_of(indices.first, share->values.dtype));
    job.advance(bytes_of(indices.count, share->values.dtype));
  });
}

void ShareCopy::fill(const std::vector<Share>& shares, Job& job) {
  write_all(shares, job, [](const Share& share, Range indices, std::byte* out) {
    EditTally tally;
    share.values.read(indices, out, tally);
    share.outcome->add(tally);
  });
}

void ShareCopy::load(const std::vector<Share>& shares, const Target& version, Job& job) {
  write_all(shares, job, [&](const Share& share, Range indices, std::byte* out) {
    const Tensor stored = version.values_of(version.at(share.id).views[0]);
    const Box box = share.key.region.box_in(share.key.whole);
    const Range positions = box.positions_of(indices);
    if (positions.count == indices.count) return stored.read(positions, out);
    const Buffer values(bytes_of(positions.count, stored.dtype));
    stored.read(positions, values.data());
    box.gather(positions, size_of(stored.dtype), values.data(), out);
  });
}

uint64_t ShareCopy::advance(const std::vector<Share>& shares, const Target& target, const StoredTensors& tensors,
                            const OutputFile& delta, Job& job) {
  Packing packing{.check = BaseCheck::changes, .updates_before = true, .weight_bytes = bytes_->size()};
  std::deque<ViewEdits> all_edits;
  for (const Share& share : shares) {
    const DType dtype = share.values.dtype;
    const Layout layout = Layout::row_major(share.key.region.shape);
    const ViewEdit edit{dtype, layout, 0, std::make_shared<ReplaceEdit>(share.values), share.outcome};
    const ViewEdits& edits = all_edits.emplace_back(ViewEdits{dtype, layout, {edit}});
    const auto read = [&edits](Range range, std::byte* out) { edits.apply(range, out); };
    packing.tensors.push_back({.name = share.key.name,
                               .dtype = dtype,
                               .shape = target.at(share.id).views[0].layout.shape,
                               .tied = tensors.all().at(share.id)});
    packing.subjects.push_back({.before = values_of(share),
                                .after = computed_tensor(share.key.name, dtype, layout.shape, read),
                                .edits = &edits,
                                .box = share.key.region.box_in(share.key.whole)});
  }
  return write_packed(delta, std::move(packing), {}, job).tables.changed_words();
}

std::map<std::string, PartDescription::Moved> measure_shares(const Plan& plan, const std::vector<Share>& shares,
                                                             const ShareCopy& copy, const Job& job) {
  const QuantizedIndex& quantized = plan.logical().quantized();
  std::map<std::string, PartDescription::Moved> moved;
  SharesByWeight by_weight;
  for (const Share& share : shares) {
    by_weight[share.id].push_back(&share);
    if (is_measured_as_stored(plan, share.id))
      add_movement(moved[share.key.name], copy.values_of(share), new_values_of(share), job);
  }
  for (const QuantizedIndex::Entry& entry : quantized.entries()) {
    if (!by_weight[entry.parts[0]].empty())
      measure_decoded(moved[quantized.target().label_of(entry.floats)], entry, by_weight, copy, job);
  }
  return moved;
}

}  // namespace pt2kit
