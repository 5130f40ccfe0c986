#include "lib/sink/safetensors_output.h"

#include <algorithm>

#include "formats/checkpoint/safetensors.h"
#include "lib/edit/replace_edit.h"
#include "lib/sink/part_writer.h"

namespace pt2kit {

uint64_t write_safetensors(const OutputFile& file, std::span<const OutputTensor> tensors, Metadata metadata, Job& job) {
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
    const ViewEdit whole{.dtype = tensor->dtype,
                         .layout = Layout::row_major(tensor->values.shape),
                         .edit = edit,
                         .outcome = tensor->outcome.get()};
    parts.push_back(part_of(zero_bytes(tensor->byte_count()), {whole}));
  }
  metadata.emplace("format", "pt");  // transformers refuses a file without this key.
  parts.insert(parts.begin(), part_of(memory_bytes("header", safetensors_header(items, metadata))));
  file.reserve(runs[0].size());
  write_runs(runs, file, Checksums::none, job);
  return runs[0].size();
}

}  // namespace pt2kit
