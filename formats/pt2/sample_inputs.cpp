#include "formats/pt2/sample_inputs.h"

#include <bit>
#include "formats/support/fail.h"
#include "formats/support/limits.h"

namespace pt2kit {
namespace {

std::optional<std::string> constant_text(const PickleValue& value) {
  switch (value.kind) {
    case PickleValue::Kind::boolean: return value.integer != 0 ? "True" : "False";
    case PickleValue::Kind::integer: return std::to_string(value.integer);
    case PickleValue::Kind::floating: return fmt::format("{}", std::bit_cast<double>(value.integer));
    case PickleValue::Kind::text: return value.text;
    default: return std::nullopt;
  }
}

}  // namespace

SampleInputs::SampleInputs(const Bytes& file) : torch_(read_torch_file(file)) {
  in_context(file->name(), [&] {
    normalize_root();
    walk_pickle(torch_.pickle, [&](PickleValue& value, const std::string& path) {
      auto tensor = as_tensor(value);
      if (const auto constant = constant_text(value)) constants_.emplace(path, *constant);
      plain_ &= tensor || value.state == nullptr;
      if (!tensor || (!tensor->meta.opaque.empty() && tensor->storage_id == nullptr)) return true;
      leaves_.push_back({&value, std::move(*tensor), path});
      return false;
    });
  });
}

void SampleInputs::normalize_root() {
  using Kind = PickleValue::Kind;
  Pickle& pickle = torch_.pickle;
  PickleValue* root = pickle.root;
  if (root->kind == Kind::tuple && root->items.size() == 2 && root->items[0]->kind == Kind::tuple &&
      (root->items[1]->kind == Kind::dict || root->items[1]->kind == Kind::none)) {
    return;
  }
  const bool is_sequence = root->kind == Kind::tuple || root->kind == Kind::list;
  pickle.root = root->kind == Kind::dict
                    ? pickle.tuple({pickle.tuple({}), root})
                    : pickle.tuple({pickle.tuple(is_sequence ? root->as_sequence() : std::vector{root}),
                                    pickle.make({Kind::dict, true})});
  changed_ = true;
}

void SampleInputs::set_device(size_t index, const Device& device) {
  PickledTensor& tensor = leaves_[index].tensor;
  if (tensor.meta.device == device) return;
  tensor.meta.device = device;
  if (tensor.storage_id == nullptr) return;
  tensor.storage_id->items[3] = torch_.pickle.text(device.text());
  changed_ = true;
}

void SampleInputs::set_values(size_t index, const Tensor& values) {
  if (values.byte_count() > limits::kJsonBytes)
    fail_invalid("a sample input of {} bytes is past the limit of {}", values.byte_count(), limits::kJsonBytes);
  std::string content(values.byte_count(), '\0');
  values.read({0, values.count()}, as_writable(content).data());
  TensorMeta changed = meta(index);
  changed.dtype = values.dtype;
  changed.layout = Layout::row_major(values.shape);
  replace(index, changed, std::move(content));
}

void SampleInputs::set_zeros(size_t index) {
  TensorMeta changed = meta(index);
  changed.layout.offset = 0;
  const uint64_t size = static_cast<uint64_t>(changed.layout.extent()) * size_of(changed.dtype);
  if (size > limits::kJsonBytes)
    fail_invalid("a sample input of {} bytes is past the limit of {}", size, limits::kJsonBytes);
  replace(index, changed, std::string(size, '\0'));
}

void SampleInputs::replace(size_t index, const TensorMeta& meta, std::string content) {
  size_t number = torch_.storages.size();
  while (torch_.storages.contains(std::to_string(number))) ++number;
  const std::string key = std::to_string(number);
  PickleValue& value = *leaves_[index].value;
  value = *pickle_tensor(torch_.pickle, meta, key, content.size());
  torch_.storages[key] = {key, memory_bytes(torch_.file->name(), std::move(content))};
  // One tensor may have been passed as several inputs.
  for (Leaf& leaf : leaves_) {
    if (leaf.value == &value) leaf.tensor = {meta, false, value.items[1]->items[0]->items[0]};
  }
  changed_ = true;
}

}  // namespace pt2kit
