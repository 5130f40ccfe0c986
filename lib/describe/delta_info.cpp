#include "lib/describe/delta_info.h"

#include <algorithm>
#include <array>
#include "formats/checkpoint/xor_delta.h"

namespace pt2kit {
namespace {

DeltaTensorInfo explain_item(const DeltaItem& item) {
  const Tensor& values = item.values->tensor;
  return {.name = item.name,
          .form = name_of(item.form),
          .dtype = std::string(name_of(values.dtype)),
          .shape = values.shape,
          .elements = static_cast<uint64_t>(values.count()),
          .bytes = values.byte_count() + (item.ids != nullptr ? item.ids->tensor.byte_count() : 0)};
}

DeltaTensorInfo explain_pair(const LoraPair& pair) {
  const Shape product = pair.product_shape();
  return {.name = pair.name,
          .form = name_of(Form::lora),
          .dtype = std::string(name_of(pair.a.dtype)),
          .shape = pair.is_stacked() ? Shape{product[0], product[1], pair.a.shape[1], product[2]}
                                     : Shape{product[0], pair.a.shape[0], row_length_of(product)},
          .elements = static_cast<uint64_t>(element_count(product)),
          .bytes = pair.a.byte_count() + pair.b.byte_count()};
}

/// The tensor's form is the mode that takes the most bytes.
DeltaTensorInfo explain_chunks(const PackedTensor& tensor) {
  constexpr std::array<std::string_view, 4> kModeNames = {"unchanged", "sparse", "rows", "dense"};
  DeltaTensorInfo entry{.name = tensor.name, .dtype = std::string(name_of(tensor.dtype)), .shape = tensor.shape};
  std::array<uint64_t, kModeNames.size()> bytes_by_mode{};
  for (const PackedChunk& chunk : tensor.chunks) {
    entry.elements += chunk.changed;
    for (const Payload& payload : chunk.payloads) {
      entry.bytes += payload.size;
      bytes_by_mode[static_cast<size_t>(payload.mode)] += payload.size;
    }
  }
  entry.form = kModeNames[static_cast<size_t>(std::ranges::max_element(bytes_by_mode) - bytes_by_mode.begin())];
  return entry;
}

}  // namespace

std::string kind_of(const DeltaFile& delta) {
  if (delta.lora) return "lora";
  if (delta.packed) return "packed delta";
  if (is_xor_delta(delta.set)) return "delta";
  const bool names_version = !delta.metadata_value(kVersionKey).value_or("").empty() ||
                             !delta.metadata_value(kBaseVersionKey).value_or("").empty();
  const bool is_partial =
      std::ranges::any_of(items_of(delta.set, {}), [](const DeltaItem& item) { return item.form != Form::whole; });
  return names_version || is_partial ? "delta" : "checkpoint";
}

DeltaInfo explain_packed(const PackedDelta& packed) {
  DeltaInfo info;
  info.base_hash = packed.fingerprint(&PackedChunk::base_hash);
  info.result_hash = packed.fingerprint(&PackedChunk::result_hash);
  for (const PackedTensor& tensor : packed.tensors) info.tensors.push_back(explain_chunks(tensor));
  return info;
}

DeltaInfo explain_delta(const DeltaFile& delta) {
  DeltaInfo info = delta.packed ? explain_packed(*delta.packed) : DeltaInfo{};
  for (const FileChange& file : delta.files) info.files.push_back(file.name);
  info.base_version = delta.metadata_value(kBaseVersionKey).value_or("");
  info.version = delta.metadata_value(kVersionKey).value_or("");
  for (const DeltaItem& item : items_of(delta.set, {})) info.tensors.push_back(explain_item(item));
  if (is_xor_delta(delta.set)) {
    for (DeltaTensorInfo& tensor : info.tensors) tensor.form = "xor";
  }
  if (!delta.lora) return info;
  for (const LoraPair& pair : delta.lora->pairs) info.tensors.push_back(explain_pair(pair));
  return info;
}

}  // namespace pt2kit
