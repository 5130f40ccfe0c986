#include "lib/match/source_items.h"

#include "formats/checkpoint/xor_delta.h"
#include "formats/support/text.h"

namespace pt2kit {
namespace {

/// The names that look like half of a pair, and are weights of their own.
std::unordered_set<std::string> whole_despite_name(const TensorSet& set, const NameMatcher& matcher) {
  std::vector<std::string> names;
  for (const NamedTensor& item : set.tensors) {
    if (looks_like_half_of_pair(item.name)) names.push_back(item.name);
  }
  const std::vector<NameMatch> matches = matcher.match_quietly(names);
  std::unordered_set<std::string> whole;
  for (size_t i = 0; i < names.size(); ++i) {
    if (matches[i].id) whole.insert(names[i]);
  }
  return whole;
}

SourceItem plain_item(const DeltaItem& item) {
  const Tensor& values = item.values->tensor;
  return {.name = item.name,
          .form = item.form,
          .dtype = values.dtype,
          .shape = values.shape,
          .elements = static_cast<uint64_t>(values.count()),
          .optional = item.values->implied || !item.values->accessory_of.empty(),
          .values = item.values,
          .ids = item.ids};
}

SourceItem packed_item(const PackedTensor& tensor) {
  const uint64_t changed = tensor.changed_words();
  // A tensor that the delta leaves alone may be one that the deployment does not have, such as an inlined scalar.
  return {.name = tensor.name,
          .form = Form::packed,
          .dtype = tensor.dtype,
          .shape = tensor.shape,
          .elements = changed,
          .optional = changed == 0 || tensor.is_tied_name,
          .packed = &tensor};
}

Tensor tensor_of_bytes(std::string bytes) {
  const Layout layout = Layout::row_major({std::ssize(bytes)});
  return Tensor::view(DType::uint8, memory_bytes("a checksum", std::move(bytes)), layout);
}

/// An embedding's factors are given as those of the output layer that it is tied to.
std::vector<Tensor> factors_of(const LoraPair& pair) {
  const bool is_turned = pair.is_embedding && pair.a.shape.size() == 2 && pair.b.shape.size() == 2;
  std::vector<Tensor> tensors{is_turned ? pair.b.permuted({1, 0}) : pair.a,
                              is_turned ? pair.a.permuted({1, 0}) : pair.b,
                              tensor_of_bytes(fmt::format("{}", pair.scale))};
  if (pair.base) tensors.push_back(*pair.base);
  return tensors;
}

}  // namespace

SourceItem whole_item(const NamedTensor& values) { return plain_item({.name = values.name, .values = &values}); }

SourceItem lora_item(const LoraPair& pair) {
  const Shape shape = pair.product_shape();
  return {.name = pair.name,
          .form = Form::lora,
          .dtype = DType::float32,
          .shape = shape,
          .elements = static_cast<uint64_t>(element_count(shape)),
          .pair = &pair};
}

std::vector<Tensor> tensors_of(const SourceItem& item, const DeltaFile& source) {
  if (is_xor_delta(source.set)) return {tensor_of_bytes(source.metadata_value(item.name).value_or(""))};
  if (item.pair != nullptr) return factors_of(*item.pair);
  if (item.packed != nullptr) return {tensor_of_bytes(item.packed->signature())};
  std::vector<Tensor> tensors;
  for (const NamedTensor* part : {item.values, item.ids}) {
    if (part != nullptr && !part->unreadable.empty()) return {};
    if (part != nullptr) tensors.push_back(part->tensor);
  }
  return tensors;
}

std::string without_numbers(const std::string& name) {
  std::string pattern;
  for (const std::string_view part : split(name, '.')) pattern += (parse_integer(part) ? "#" : std::string(part)) + ".";
  return pattern;
}

bool looks_like_half_of_pair(const std::string& name) { return is_word_of("rows indices values", leaf_name(name)); }

std::vector<SourceItem> source_items(const DeltaFile& source, const NameMatcher& names) {
  std::vector<SourceItem> items;
  for (const DeltaItem& item : items_of(source.set, whole_despite_name(source.set, names)))
    items.push_back(plain_item(item));
  if (source.packed) {
    for (const PackedTensor& tensor : source.packed->tensors) {
      SourceItem item = packed_item(tensor);
      items.push_back(item);
      item.optional = true;
      for (const std::string& name : tensor.tied) items.emplace_back(item).name = name;
    }
  }
  if (source.lora) {
    for (const LoraPair& pair : source.lora->pairs) items.push_back(lora_item(pair));
  }
  return items;
}

}  // namespace pt2kit
