#include "lib/plan/graph_scales.h"

#include "formats/io/json.h"

namespace pt2kit {
namespace {

/// PyTorch writes a space after each comma and colon. Leaving the spaces out makes room for any number.
std::string with_scale(const std::string& text, const GraphScale& scale, const std::string& file) {
  Json node = parse_json(text, file);
  for (Json& input : node.at("inputs")) {
    if (input.at("name") == "scale") input["arg"] = {{"as_float", scale.scale}};
    if (input.at("name") == "zero_point") input["arg"] = {{"as_int", scale.zero_point}};
  }
  std::string patched = dump_json(node);
  if (patched.size() > text.size())
    refuse("{} has no room for a new scale; load it in PyTorch and save it again", file);
  return patched.insert(patched.size() - 1, text.size() - patched.size(), ' ');
}

}  // namespace

std::map<std::string, std::vector<BytePatch>> graph_scale_patches(const Archive& archive, const Plan& plan) {
  std::map<std::string, std::vector<BytePatch>> patches;
  for (const auto& [id, scale] : plan.graph_scales) {
    const std::string& entry = archive.models[id.model].graph_entry;
    const ByteSource& graph = *archive.container.require(entry).bytes;
    for (const Node* node : scale.nodes) {
      std::string text = with_scale(graph.read_string(node->text_offset, node->text_size), scale, graph.name());
      patches[entry].push_back(
          {node->text_offset, node->text_size, std::make_shared<const std::string>(std::move(text))});
    }
  }
  return patches;
}

void plan_graph_scales(const Archive& archive, Plan& plan) {
  for (auto& [entry, patches] : graph_scale_patches(archive, plan))
    plan.entries[entry] = patched_bytes(archive.container.require(entry).bytes, std::move(patches));
}

}  // namespace pt2kit
