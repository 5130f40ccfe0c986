#include "lib/open/weight_reader.h"

namespace pt2kit {

WeightReader::WeightReader(const Path& source, uint64_t entry)
    : location_(locate(operation_, entry == 0 ? source : Path(location_of_entry(source, entry)))),
      source_(open_weights(operation_, location_, {}, {})) {
  if (!source_.archive) std::erase_if(source_.set.tensors, [](const NamedTensor& item) { return !item.model.empty(); });
}

Json WeightReader::describe() const {
  Json tensors = Json::array();
  for (const NamedTensor& item : source_.set.tensors) {
    tensors.push_back(
        {{"name", item.name}, {"dtype", item.dtype_name()}, {"shape", item.tensor.shape}, {"implied", item.implied}});
  }
  Json channel;
  if (const ChannelName& named = location_.named; named.channel) {
    channel = {{"name", named.channel->name()},
               {"location", named.location},
               {"pinned", location_of_entry(named.location, location_.entry.number)},
               {"version", location_.entry.version},
               {"entry", location_.entry.number},
               {"entry_id", named.channel->entry_id_of(location_.entry)}};
  }
  Json components = Json::array();
  for (const Component& component : source_.set.components) components.push_back(component.name);
  return {{"channel", std::move(channel)}, {"other_models", std::move(components)}, {"tensors", std::move(tensors)}};
}

void WeightReader::read(size_t index, Range elements, std::span<std::byte> out) {
  constexpr int64_t kElementsPerTask = int64_t{1} << 21;
  if (index >= source_.set.tensors.size()) fail_not_found("there is no tensor {}", index);
  const NamedTensor& item = source_.set.tensors[index];
  if (!item.unreadable.empty()) refuse("{} is {}, so its values cannot be read", printable(item.name), item.unreadable);
  if (elements.first < 0 || elements.count < 0 || elements.count > item.tensor.count() - elements.first)
    fail_usage("{} has {} elements, so it lacks some of those asked for", printable(item.name), item.tensor.count());
  if (out.size() < bytes_of(elements.count, item.tensor.dtype))
    fail_usage("the memory for {} is too small", printable(item.name));
  operation_.job().for_each(static_cast<size_t>(divide_up(elements.count, kElementsPerTask)), [&](size_t task) {
    const int64_t done = static_cast<int64_t>(task) * kElementsPerTask;
    item.tensor.read({elements.first + done, std::min(kElementsPerTask, elements.count - done)},
                     out.data() + bytes_of(done, item.tensor.dtype));
  });
}

}  // namespace pt2kit
