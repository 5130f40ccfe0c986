#include "lib/describe/graph_diff.h"

#include <array>
#include "formats/pt2/graph/repair.h"
#include "formats/support/text.h"
#include "lib/describe/model_info.h"

namespace pt2kit {
namespace {

std::string ports_text(const std::vector<PortInfo>& ports) {
  std::vector<std::string> parts;
  for (const PortInfo& port : ports) {
    parts.push_back(port.dtype.empty() ? port.name + " " + port.value
                                       : fmt::format("{}: {}[{}]", port.name, port.dtype, join(port.shape, ", ")));
  }
  return "(" + join(parts, ", ") + ")";
}

std::vector<std::string> all_lines(const ModelInfo& model) {
  std::vector<std::string> lines;
  for (const GraphInfo& graph : model.graphs) lines.insert(lines.end(), graph.lines.begin(), graph.lines.end());
  return lines;
}

/// Moving a model may replace one portable operator with another, and both give the same values.
bool is_same_node(const std::string& a, const std::string& b) {
  const auto plain = [](std::string line) {
    for (const auto& [from, to] : kPortableOperators) {
      if (const size_t at = line.find(from); at != std::string::npos) line.replace(at, from.size(), to);
    }
    return line;
  };
  return a == b || plain(a) == plain(b);
}

std::string nesting_of(const Model& model) { return model.program ? model.program->nesting : ""; }

/// AOTInductor names its files by a hash of their code.
std::set<std::string> compiled_files(const Archive& archive, const Model& model) {
  std::set<std::string> names;
  if (!model.compiled) return names;
  const std::string folder = fmt::format("{}{}/", kCompiledFolder, model.name);
  for (const Entry& entry : archive.container.entries) {
    if (entry.name.starts_with(folder)) names.insert(entry.name);
  }
  return names;
}

void compare_listings(const std::string& model, const ModelInfo& before, const ModelInfo& after,
                      std::vector<std::string>& out) {
  const std::vector<std::string> old_lines = all_lines(before);
  const std::vector<std::string> new_lines = all_lines(after);
  const auto [old_line, new_line] = std::ranges::mismatch(old_lines, new_lines, is_same_node);
  if (old_line == old_lines.end() && new_line == new_lines.end()) return;
  out.push_back(fmt::format("{}: the graph changed ({} nodes to {}), first at line {}", model, before.node_count,
                            after.node_count, old_line - old_lines.begin() + 1));
  if (old_line != old_lines.end()) out.push_back("- " + *old_line);
  if (new_line != new_lines.end()) out.push_back("+ " + *new_line);
  std::map<std::string, std::pair<uint64_t, uint64_t>> counts;
  for (const auto& [name, count] : before.operators) counts[name].first = count;
  for (const auto& [name, count] : after.operators) counts[name].second = count;
  for (const auto& [name, count] : counts) {
    if (count.first != count.second)
      out.push_back(fmt::format("{}: calls of {} went from {} to {}", model, name, count.first, count.second));
  }
}

/// Custom objects cannot be compared by value, so their pickles are.
void compare_objects(const Model& old_model, const Model& new_model, std::vector<std::string>& out) {
  std::map<std::string_view, std::array<std::vector<Bytes>, 2>> objects;
  for (const size_t side : {0U, 1U}) {
    for (const Weight& weight : (side == 0 ? old_model : new_model).weights) {
      if (!weight.is_tensor()) objects[weight.name][side] = weight.raw;
    }
  }
  for (const auto& [name, sides] : objects) {
    if (!same_raw_bytes(sides[0], sides[1]))
      out.push_back(fmt::format("{}: the pickled object {} changed", old_model.name, name));
  }
}

void compare_models(const Archive& old_archive, const Model& old_model, const Archive& new_archive,
                    const Model& new_model, std::vector<std::string>& out) {
  std::vector<std::string> ignored;
  const ModelInfo before = describe_model(old_archive, old_model, true, ignored);
  const ModelInfo after = describe_model(new_archive, new_model, true, ignored);
  const auto compare = [&](std::string_view what, const std::string& from, const std::string& to) {
    if (from != to) out.push_back(fmt::format("{}: {} changed from {} to {}", old_model.name, what, from, to));
  };
  compare("inputs", ports_text(before.inputs), ports_text(after.inputs));
  compare("outputs", ports_text(before.outputs), ports_text(after.outputs));
  compare("size ranges", "(" + join(before.symbols, ", ") + ")", "(" + join(after.symbols, ", ") + ")");
  compare("devices", join(before.devices, ", "), join(after.devices, ", "));
  if (nesting_of(old_model) != nesting_of(new_model))
    out.push_back(old_model.name + ": the nesting of inputs or outputs changed");
  compare_listings(old_model.name, before, after, out);
  if (compiled_files(old_archive, old_model) != compiled_files(new_archive, new_model))
    out.push_back(old_model.name + ": the compiled code changed");
  compare_objects(old_model, new_model, out);
}

void compare_extra_files(const Archive& before, const Archive& after, std::vector<std::string>& warnings) {
  std::map<std::string, std::pair<const Entry*, const Entry*>> files;
  for (const Archive* archive : {&before, &after}) {
    for (const Entry& entry : archive->container.entries) {
      if (!entry.name.starts_with("extra/") && !entry.name.starts_with("extra_files/")) continue;
      auto& [old_file, new_file] = files[entry.name.substr(entry.name.find('/') + 1)];
      (archive == &before ? old_file : new_file) = &entry;
    }
  }
  for (const auto& [name, sides] : files) {
    const auto& [old_file, new_file] = sides;
    if (old_file == nullptr || new_file == nullptr || !same_bytes(old_file->bytes, new_file->bytes))
      warnings.push_back(fmt::format("the extra file {} differs, which counts as no change to the model", name));
  }
}

}  // namespace

std::vector<std::string> graph_differences(const Source& old_side, const Source& new_side, const std::string& model,
                                           std::vector<std::string>& warnings) {
  std::vector<std::string> out;
  if (!old_side.archive || !new_side.archive) return out;
  const Archive& before = *old_side.archive;
  const Archive& after = *new_side.archive;
  compare_extra_files(before, after, warnings);
  std::map<std::string, std::pair<const Model*, const Model*>> models;
  for (const size_t index : before.select_models(model))
    models[before.models[index].name].first = &before.models[index];
  for (const size_t index : after.select_models(model)) models[after.models[index].name].second = &after.models[index];
  for (const auto& [name, pair] : models) {
    if (pair.first != nullptr && pair.second != nullptr) {
      compare_models(before, *pair.first, after, *pair.second, out);
    } else {
      out.push_back(fmt::format("the model {} was {}", name, pair.first == nullptr ? "added" : "removed"));
    }
  }
  return out;
}

}  // namespace pt2kit
