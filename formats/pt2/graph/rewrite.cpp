#include "formats/pt2/graph/rewrite.h"

#include <utility>

#include "formats/torch/records.h"

namespace pt2kit {

GraphRewrite::GraphRewrite(const Program& program) : program_(program), changes_(program.values.size()) {}

void GraphRewrite::move_value(size_t value, const Device& device, bool at_start) {
  const GraphValue& old = program_.values[value];
  const auto [entry, is_new] = records_.try_emplace({old.type, device.text(), at_start}, nullptr, device);
  Text& text = entry->second.first;
  if (is_new) {
    Json record = old.type->record;
    const bool shifts = at_start && program_.meta_of(value).layout.offset != 0;
    if (shifts) record.at("storage_offset") = {{"as_int", 0}};
    if (write_device(record.at("device"), device) || shifts) text = std::make_shared<std::string>(dump_json(record));
  }
  changes_[value] = &entry->second;
  if (text) patches_.push_back({old.text_offset, old.type->text_size, text});
}

void GraphRewrite::move_argument(const Argument& argument, const Device& device) {
  Json body = parse_json(argument.literal->text, program_.name);
  const bool changes = body.is_object() ? write_device(body, device) : std::exchange(body, device.type) != device.type;
  if (changes)
    patches_.push_back(
        {argument.text_offset, argument.literal->text.size(), std::make_shared<std::string>(dump_json(body))});
}

Bytes GraphRewrite::apply(Bytes original) const {
  std::vector<BytePatch> patches = patches_;
  for (const auto& [node, target] : retargeted_) {
    Json record = parse_json(original->read_string(node->text_offset, node->text_size), program_.name);
    record["target"] = "torch.ops." + std::string(target);
    for (Json& input : record["inputs"]) {
      if (input["name"] == "size") input["name"] = "shape";
    }
    patches.push_back({node->text_offset, node->text_size, std::make_shared<std::string>(dump_json(record))});
  }
  return patched_bytes(std::move(original), std::move(patches));
}

}  // namespace pt2kit
