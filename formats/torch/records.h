#pragma once

// The small records of PyTorch's export schema that graphs, weight configs and pickled fake tensors have in common.

#include "formats/io/json.h"
#include "formats/tensor/tensor_meta.h"

namespace pt2kit {

Device read_device(const Json& record);
/// Changes a record only if it names another device, and says whether it did.
bool write_device(Json& record, const Device& device);

/// The name of a schema dtype code, known or not.
std::string schema_dtype_name(int64_t code);

/// A symbolic size becomes its example value, or -1 if it has none.
TensorMeta read_tensor_meta(const Json& record);
Json tensor_meta_record(const TensorMeta& meta);

/// A size as people write it: "4", "s0" or "2*s0 + 1".
std::string size_text(const Json& size);

}  // namespace pt2kit
