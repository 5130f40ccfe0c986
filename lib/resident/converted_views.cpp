#include "lib/resident/converted_views.h"

#include <algorithm>

#include "formats/checkpoint/model_config.h"

namespace pt2kit {
namespace {

void add_views(ResidentTensor view, const LoadedName& loaded, uint64_t width, std::vector<ResidentTensor>& out) {
  Shape& shape = view.shape;
  if (loaded.layout == LoadedLayout::transposed || loaded.layout == LoadedLayout::transposed_to_fit) {
    const size_t axis = loaded.layout == LoadedLayout::transposed ? 0 : 1;
    // transformers leaves a square tensor as it is, since its shape fits.
    if (shape.size() != axis + 2 || (axis == 1 && shape[1] == shape[2])) return;
    std::swap(shape[axis], shape[axis + 1]);
    std::swap(view.strides[axis], view.strides[axis + 1]);
  }
  const int64_t count = std::ssize(loaded.names);
  if (count > 1 && (shape.empty() || shape[0] % count != 0)) return;
  if (count > 1) shape[0] /= count;
  for (int64_t chunk = 0; chunk < count; ++chunk) {
    const int64_t first = chunk == 0 ? 0 : chunk * shape[0] * view.strides[0];
    ResidentTensor& added = out.emplace_back(view);
    added.name = loaded.names[static_cast<size_t>(chunk)];
    added.data = std::shared_ptr<void>(view.data,
                                       static_cast<std::byte*>(view.data.get()) + static_cast<uint64_t>(first) * width);
  }
}

}  // namespace

ConvertedViews::ConvertedViews(const Target& target, const LiveWeights& live) : target_(target), live_(live) {
  const size_t model = live.models[0];
  const SchemeClues& clues = target.models[model].clues;
  if (clues.model_config.empty() || (live.models.size() > 1 && !target.models[model].is_main)) return;
  const LoadRules rules(model_config_of(clues));
  for (size_t index = 0; index < live.tensors.size(); ++index) {
    const ResidentTensor& tensor = live.tensors[index];
    if (live.ids[index].model != model || tensor.sharded) continue;
    LoadedName loaded = rules.loaded_name(tensor.name);
    if (loaded.layout == LoadedLayout::stacked) {
      Stack& stack = stacks_[loaded.names[0]];
      stack.parts = loaded.parts;
      stack.members.emplace(std::pair(loaded.expert, loaded.part), index);
    } else if (loaded != LoadedName{{tensor.name}}) {
      singles_.emplace_back(index, std::move(loaded));
    }
  }
  std::set<size_t> storages;
  std::erase_if(stacks_, [&](const auto& entry) { return !can_fuse(entry.second, storages); });
}

bool ConvertedViews::can_fuse(const Stack& stack, std::set<size_t>& storages) const {
  const ResidentTensor& first = live_.tensors[stack.members.begin()->second];
  const auto last_expert = static_cast<size_t>(stack.members.rbegin()->first.first);
  if (last_expert >= stack.members.size() || stack.members.size() != (last_expert + 1) * stack.parts ||
      (first.shape.empty() && stack.parts > 1))
    return false;
  return std::ranges::all_of(stack.members, [&](const auto& member) {
    const ResidentTensor& tensor = live_.tensors[member.second];
    const StorageView& view = view_of(member.second);
    return std::tie(tensor.dtype, tensor.device, tensor.shape) == std::tie(first.dtype, first.device, first.shape) &&
           view.layout.is_row_major() &&
           live_.storages.at(view.storage).size == bytes_of(view.layout.count(), view.dtype) &&
           storages.insert(view.storage).second;
  });
}

std::vector<std::vector<size_t>> ConvertedViews::runs() const {
  std::vector<std::vector<size_t>> runs;
  for (const auto& [name, stack] : stacks_) {
    std::vector<size_t>& run = runs.emplace_back();
    for (const auto& [position, tensor] : stack.members) run.push_back(view_of(tensor).storage);
  }
  return runs;
}

std::vector<ResidentTensor> ConvertedViews::tensors() const {
  std::vector<ResidentTensor> views;
  for (const auto& [index, loaded] : singles_)
    add_views(live_.tensors[index], loaded, size_of(view_of(index).dtype), views);
  for (const auto& [name, stack] : stacks_) {
    ResidentTensor& fused = views.emplace_back(live_.tensors[stack.members.begin()->second]);
    fused.name = name;
    if (stack.parts > 1) fused.shape[0] *= static_cast<int64_t>(stack.parts);
    fused.shape.insert(fused.shape.begin(), static_cast<int64_t>(stack.members.size() / stack.parts));
    fused.strides = Layout::row_major(fused.shape).strides;
  }
  return views;
}

}  // namespace pt2kit
