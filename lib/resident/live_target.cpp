#include "lib/resident/live_target.h"

#include "formats/io/buffer.h"
#include "formats/support/fail.h"
#include "formats/tensor/computed.h"
#include "gpu/memory_bytes.h"

namespace pt2kit {
namespace {

[[noreturn]] void refuse_reading(const std::string& name) {
  refuse(
      "{}: values outside the slices are needed, as they are for save_undo and an XOR delta, and for max_change or a "
      "partial change of a quantized weight. Publish the change to a channel, and pull it",
      name);
}

/// A storage that reads a tensor's elements from its slices.
Storage sliced_storage(const std::string& name, const StorageView& view, const SlicedTensor& tensor) {
  std::vector<Box> boxes;
  std::vector<Tensor> contents;
  for (const LiveSlice& slice : tensor.slices) {
    if (slice.box.count() == 0) continue;
    boxes.push_back(slice.box);
    const uint64_t size = bytes_of(slice.view.layout.extent(), view.dtype);
    contents.push_back(
        Tensor::view(view.dtype, bytes_in_memory(name, slice.space->reader(), slice.memory, size), slice.view.layout));
  }
  const auto read = [name, boxes, contents](Range range, std::byte* out) {
    std::vector<Range> held;
    for (const Box& box : boxes) std::ranges::copy(box.runs_in(range), std::back_inserter(held));
    if (count_in(joined(std::move(held))) != range.count) refuse_reading(name);
    for (size_t i = 0; i < boxes.size(); ++i) {
      const Range indices = boxes[i].indices_in(range);
      const Buffer own(bytes_of(indices.count, contents[i].dtype));
      contents[i].read(indices, own.data());
      boxes[i].scatter(range, size_of(contents[i].dtype), own.data(), out);
    }
  };
  return {.bytes = computed_tensor(name, view.dtype, view.layout.shape, read).pieces[0].bytes,
          .slices = std::move(boxes)};
}

Storage absent_storage(const std::string& name, uint64_t size) {
  const auto read = [name](Range /*range*/, std::byte* /*out*/) { refuse_reading(name); };
  return {.bytes = computed_tensor(name, DType::uint8, {static_cast<int64_t>(size)}, read).pieces[0].bytes,
          .slices = std::vector<Box>()};
}

}  // namespace

Target live_target(Target loaded, const LiveWeights& live) {
  for (size_t index = 0; index < loaded.storages.size(); ++index) {
    const uint64_t size = loaded.storages[index].bytes->size();
    const auto whole = live.storages.find(index);
    loaded.storages[index] =
        whole == live.storages.end()
            ? absent_storage(loaded.name, size)
            : Storage{bytes_in_memory(loaded.name, whole->second.space->reader(), whole->second.memory, size)};
  }
  for (const auto& [index, tensor] : live.sliced) {
    const StorageView& stored = loaded.at(tensor.ids[0]).views[0];
    const StorageView view{index, stored.dtype, Layout::row_major(stored.layout.shape)};
    loaded.storages.push_back(sliced_storage(loaded.label_of(tensor.ids[0]), view, tensor));
    for (const WeightId id : tensor.ids) loaded.at(id).views = {view};
  }
  return loaded;
}

}  // namespace pt2kit
