#include "lib/sink/safetensors_output.h"

#include <algorithm>
#include <unordered_map>

#include "formats/checkpoint/safetensors.h"
#include "lib/edit/replace_edit.h"

namespace pt2kit {

std::map<std::string, std::string> drop_tied(std::vector<OutputTensor>& tensors) {
  std::map<std::string, std::string> ties;
  std::unordered_map<std::string, std::string> first_names;
  std::vector<OutputTensor> kept;
  for (OutputTensor& tensor : tensors) {
    const auto [first, is_new] = first_names.emplace(tensor.values.alias_key(), tensor.name);
    if (is_new || tensor.byte_count() == 0) {
      kept.push_back(std::move(tensor));
    } else {
      ties[tensor.name] = first->second;
    }
  }
  tensors = std::move(kept);
  return ties;
}

uint64_t write_safetensors(const OutputFile& file, std::span<const OutputTensor> tensors,
                           std::map<std::string, std::string> metadata, Job& job) {
  std::vector<const OutputTensor*> order;
  for (const OutputTensor& tensor : tensors) order.push_back(&tensor);
  // The format allows no padding, so wider types go first and every tensor is aligned.
  std::ranges::stable_sort(order, std::greater<>(), [](const OutputTensor* tensor) { return size_of(tensor->dtype); });
  std::vector<SafetensorsItem> items;
  std::vector<PartRun> runs(1);
  std::vector<Part>& parts = runs[0].parts;
  for (const OutputTensor* tensor : order) {
    items.push_back({tensor->name, tensor->dtype, tensor->values.shape});
    const auto edit = std::make_shared<ReplaceEdit>(ValueReader{tensor->values, tensor->dtype});
    parts.push_back(part_of(zero_bytes(tensor->byte_count()), {{tensor->dtype, Layout::row_major(tensor->values.shape),
                                                                0, edit, tensor->outcome.get()}}));
  }
  metadata.emplace("format", "pt");  // transformers refuses a file without it.
  parts.insert(parts.begin(), part_of(memory_bytes("header", safetensors_header(items, metadata))));
  file.reserve(runs[0].size());
  write_runs(runs, &file, false, job);
  return runs[0].size();
}

}  // namespace pt2kit
