#pragma once

#include <set>

#include "formats/checkpoint/tensor_set.h"

namespace pt2kit {

bool looks_like_safetensors(std::string_view start);

/// The first byte of the header. An update in place changes that byte, so that no reader accepts the file meanwhile.
enum class HeaderMark : char { whole = '{', changing = 'J', changed = 'K' };
constexpr uint64_t kHeaderMarkOffset = 8;
/// The mark in a file's first bytes. A file of any other format counts as `whole`.
HeaderMark header_mark(std::string_view start);

/// Reads and validates the header. Every tensor is a row-major view of a slice of `file` of its own; `offsets`, if
/// given, receives where each slice begins.
TensorSet read_safetensors(const Bytes& file, std::vector<uint64_t>* offsets = nullptr);

/// `save_model` stores tied tensors once and records {dropped name: kept name} in the metadata. This adds the dropped
/// names.
void add_tied_names(TensorSet& set);

/// The parts of a valid file, in order, that make it without the tensors whose data begins at `offsets`.
std::vector<Bytes> safetensors_without(const Bytes& file, const std::set<uint64_t>& offsets);

/// A header of the same length as the file's, without some keys of its metadata. Empty if it has none of them.
std::string header_without(const ByteSource& file, const std::vector<std::string>& keys);

struct SafetensorsItem {
  std::string name;
  DType dtype;
  Shape shape;
};

/// The bytes that come before the data of `items`, which follow in this order with no gaps. The length is a multiple
/// of 8 and at least `min_bytes`.
std::string safetensors_header(const std::vector<SafetensorsItem>& items,
                               const std::map<std::string, std::string>& metadata, uint64_t min_bytes = 0);

}  // namespace pt2kit
