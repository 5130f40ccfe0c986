#include "formats/torch/subclass.h"

#include "formats/io/json.h"
#include "formats/support/text.h"

namespace pt2kit {

std::optional<TorchaoTensor> as_torchao_tensor(const PickleValue& value) {
  if (!value.calls("torch._tensor", "_rebuild_from_type_v2")) return std::nullopt;
  const auto& arguments = value.items[1]->as_sequence(4);
  const std::string type = arguments[1]->global_name();
  const PickleValue& state = *arguments[3];
  const std::optional<PickledTensor> whole = as_tensor(value);
  if (!whole || !type.starts_with("torchao.") || !is_word_of("Int8Tensor Float8Tensor", leaf_name(type)) ||
      !state.members_are_pairs)
    return std::nullopt;
  TorchaoTensor found;
  Json data = {{"dtype", {{"_type", "torch.dtype"}, {"_data", whole->meta.dtype_name()}}}};
  for (size_t i = 0; i < state.members.size(); i += 2) {
    const std::string& key = state.members[i]->text;
    const PickleValue& member = *state.members[i + 1];
    if (auto part = as_tensor(member)) {
      if (part->storage_id == nullptr || !part->meta.opaque.empty()) return std::nullopt;
      found.parts.emplace_back(key, std::move(*part));
    }
    if (key == "reduce_range") data[key] = member.integer != 0;
  }
  if (found.parts.empty()) return std::nullopt;
  found.description = dump_json({{"_type", leaf_name(type)}, {"_data", std::move(data)}});
  return found;
}

std::string torchao_part_name(std::string_view name, std::string_view attribute) {
  return fmt::format("{}_{}_{}", name.substr(0, name.size() - leaf_name(name).size()), leaf_name(name), attribute);
}

}  // namespace pt2kit
