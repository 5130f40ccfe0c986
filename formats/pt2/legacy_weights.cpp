// PyTorch 2.8 and earlier keep a model's weights in one torch.save file, and its constants in another.

#include "formats/pt2/archive_builder.h"
#include "formats/support/fail.h"
#include "formats/torch/raw_values.h"

namespace pt2kit {
namespace {

Weight read_pickled_weight(ArchiveBuilder& builder, size_t entry, const TorchFile& torch, const std::string& name,
                           const PickleValue& value) {
  Weight weight;
  weight.name = name;
  const auto tensor = as_tensor(value);
  if (!tensor) {
    weight.content = Weight::Content::object;
    weight.meta.opaque = "a custom object";
    weight.meta.unknown_dtype = "object";
    return weight;
  }
  weight.meta = tensor->meta;
  if (tensor->is_parameter) weight.listed_as = WeightKind::parameter;
  const int64_t count = weight.meta.layout.count();
  if (!weight.meta.opaque.empty()) return weight;
  weight.meta.layout.extent();
  if (tensor->storage_id == nullptr && count > 0) weight.content = Weight::Content::placeholder;
  if (tensor->storage_id != nullptr) {
    builder.add_view(weight, {builder.storage_of_nested(entry, torch, *tensor), weight.meta.dtype, weight.meta.layout});
  }
  return weight;
}

}  // namespace

void read_legacy_weights(ArchiveBuilder& builder, Model& model) {
  for (const std::string& path : model.legacy_entries) {
    const Bytes& file = builder.container().require(path).bytes;
    if (file->size() == 0) continue;
    const TorchFile torch = read_torch_file(file, builder.audit());
    const PickleValue& root = *torch.pickle.root;
    in_context(file->name(), [&] {
      if (!root.members_are_pairs && !root.calls("collections", "OrderedDict"))
        fail_invalid("it holds no dictionary of tensors");
      check_tensor_count(root.members.size() / 2);
      RawValues raw(torch);
      for (size_t i = 0; root.members_are_pairs && i < root.members.size(); i += 2) {
        model.weights.push_back(read_pickled_weight(builder, builder.container().index.at(path), torch,
                                                    root.members[i]->as_text(), *root.members[i + 1]));
        Weight& weight = model.weights.back();
        if (path == model.legacy_entries.back()) weight.listed_as = WeightKind::constant;
        if (weight.meta.opaque.empty()) continue;
        Weight whole = std::move(weight);
        model.weights.pop_back();
        if (builder.add_parts(model, whole, builder.container().index.at(path), torch, *root.members[i + 1])) continue;
        whole.raw = raw.of(*root.members[i + 1]);
        model.weights.push_back(std::move(whole));
      }
    });
  }
}

}  // namespace pt2kit
