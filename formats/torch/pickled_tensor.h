#pragma once

// The calls with which PyTorch pickles a tensor.

#include <functional>
#include <optional>

#include "formats/tensor/tensor_meta.h"
#include "formats/torch/pickle.h"

namespace pt2kit {

struct PickledTensor {
  TensorMeta meta;
  bool is_parameter = false;
  /// The id of the tensor's storage: ("storage", type, key, device, size). Null for a meta or fake tensor, which has no
  /// data.
  PickleValue* storage_id = nullptr;

  const std::string& storage_key() const { return storage_id->items[2]->as_text(); }
};

/// Describes `value` if it is a tensor.
std::optional<PickledTensor> as_tensor(const PickleValue& value);

/// The size of the elements that a storage id counts in.
uint64_t storage_element_bytes(const PickleValue& storage_id);

/// Pickles a tensor over a new storage of `storage_bytes`.
PickleValue* pickle_tensor(Pickle& pickle, const TensorMeta& meta, const std::string& key, uint64_t storage_bytes);

/// Visits the root and what it holds, in the order of the file, once for each way to reach it. `visit` gets the keys
/// that lead to a value, joined by dots, and returns whether to look inside it.
void walk_pickle(const Pickle& pickle, const std::function<bool(PickleValue&, const std::string& path)>& visit);

}  // namespace pt2kit
