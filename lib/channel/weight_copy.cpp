#include "lib/channel/weight_copy.h"

#include "formats/support/fail.h"
#include "formats/support/machine.h"
#include "gpu/memory_space.h"
#include "lib/open/patched_storage.h"

namespace pt2kit {
namespace {

constexpr uint64_t kCopiedBytes = uint64_t{2} << 20;

}  // namespace

class WeightCopy::Block final : public ByteSource {
 public:
  Block(uint64_t size, Allocation memory) : ByteSource("the publisher's copy", size), memory_(std::move(memory)) {}

  std::byte* data() const { return memory_.get(); }
  void fill(const ByteSource& from, uint64_t at) const {
    from.read(at, {data() + at, std::min(kCopiedBytes, size() - at)});
  }

 private:
  void read_within(uint64_t offset, ByteSpan out) const override {
    std::memcpy(out.data(), data() + offset, out.size());
  }

  Allocation memory_;
};

WeightCopy::WeightCopy(const Target& version, Job& job) : target_(version) {
  uint64_t total = 0;
  for (const Storage& storage : version.storages) total += round_up<uint64_t>(storage.bytes->size(), 64);
  if (total > available_memory_bytes())
    fail_out_of_memory("a copy of {} needs {} bytes, and {} are free", version.name, total, available_memory_bytes());
  const Allocation memory = open_space({"cpu"}, job.threads())->allocate(std::max<uint64_t>(total, 1));
  std::vector<std::pair<size_t, uint64_t>> tasks;
  for (uint64_t start = 0; Storage& storage : target_.storages) {
    const uint64_t size = storage.bytes->size();
    for (uint64_t at = 0; at < size; at += kCopiedBytes) tasks.emplace_back(blocks_.size(), at);
    storage = {blocks_.emplace_back(std::make_shared<Block>(size, Allocation(memory, memory.get() + start)))};
    start += round_up<uint64_t>(size, 64);
  }
  job.for_each(tasks.size(), [&](size_t i) {
    blocks_[tasks[i].first]->fill(*version.storages[tasks[i].first].bytes, tasks[i].second);
  });
  for (Model& model : target_.models) {
    for (Weight& weight : model.weights) {
      for (Bytes& raw : weight.raw) raw = memory_bytes(raw->name(), raw->read_string(0, raw->size()));
    }
  }
}

void WeightCopy::advance(const std::shared_ptr<const PackedDelta>& delta, Origin origin, const std::string& name,
                         Notes notes, const Job& job) {
  struct Task {
    const PackedTensor* tensor;
    Range chunk;
    std::byte* values;
  };
  std::vector<Task> tasks;
  for (const auto& [index, views] : views_changed_by(*delta, target_)) {
    const std::shared_ptr<Block>& block = blocks_[index];
    if (!lie_apart(views)) {
      // The first read makes all of it, so the block is not read after it has begun to change.
      const Bytes patched = patched_storage(block, delta, views);
      for (uint64_t at = 0; at < block->size(); at += kCopiedBytes) block->fill(*patched, at);
      continue;
    }
    for (const PatchedView& view : views) {
      for (const Range chunk : cut({0, view.layout.count()}, kChunkElements)) {
        if (view.tensor->chunks[static_cast<size_t>(chunk.first / kChunkElements)].mode != ChunkMode::unchanged)
          tasks.push_back(
              {view.tensor, chunk, block->data() + view.begin_byte() + bytes_of(chunk.first, view.tensor->dtype)});
      }
    }
  }
  job.for_each(tasks.size(), [&](size_t i) {
    if (origin == Origin::this_copy) {
      const DecodedChunk decoded = delta->decode(*tasks[i].tensor, tasks[i].chunk);
      const DType word = component_of(tasks[i].tensor->dtype);
      return take_steps_unchecked(word, {.values = tasks[i].values,
                                         .positions = decoded.positions.empty() ? nullptr : decoded.positions.data(),
                                         .steps = decoded.steps.data(),
                                         .step_count = static_cast<uint32_t>(decoded.steps.size() / size_of(word))});
    }
    const StepTally tally = delta->apply(*tasks[i].tensor, tasks[i].chunk, tasks[i].values);
    if (tally.base_chunks != 1 || tally.wrong_results > 0)
      delta->fail_decoding(*tasks[i].tensor, "it does not fit the version before it");
  });
  target_.name = name;
  target_.notes = std::move(notes);
}

}  // namespace pt2kit
