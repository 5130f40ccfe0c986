#include "cli/inspect_text.h"

#include <algorithm>
#include <array>

#include <span>
#include "cli/output.h"
#include "lib/text/history_text.h"

namespace pt2 {
namespace {

using pt2kit::ModelInfo;
using pt2kit::TensorInfo;

constexpr size_t kNamesShown = 4;

void field(std::string_view label, std::string_view text) { print_wrapped(fmt::format("  {:<10}", label), text); }

void print_ports(std::string_view label, const std::vector<pt2kit::PortInfo>& ports, bool all) {
  const size_t shown = all ? ports.size() : std::min<size_t>(ports.size(), 8);
  for (size_t i = 0; i < shown; ++i) {
    const pt2kit::PortInfo& port = ports[i];
    const std::string constant = port.name + (port.name.empty() || port.value.empty() ? "" : " = ") + port.value;
    field(i == 0 ? label : "", port.dtype.empty() ? constant
                                                  : fmt::format("{}: {} [{}] on {}", port.name, port.dtype,
                                                                listed(port.shape), port.device));
  }
  if (shown < ports.size()) field("", fmt::format("and {} more, which --graph lists", ports.size() - shown));
}

std::string tally_text(const std::map<std::string, uint64_t>& counts, bool plural) {
  std::vector<std::pair<std::string, uint64_t>> sorted(counts.begin(), counts.end());
  std::ranges::stable_sort(sorted, std::greater<>(), &std::pair<std::string, uint64_t>::second);
  std::vector<std::string> parts;
  for (const auto& [name, count] : sorted)
    parts.push_back(plural ? counted(count, name) : fmt::format("{} {}", count_text(count), name));
  return listed(parts);
}

void print_weights(const ModelInfo& model, bool in_archive) {
  std::map<std::string, uint64_t> kinds;
  std::map<std::string, uint64_t> dtypes;
  std::vector<std::string> missing;
  std::vector<std::string> xl;
  std::vector<std::string> shared;
  bool loads_as_zeros = false;
  for (const TensorInfo& tensor : model.tensors) {
    ++kinds[tensor.kind];
    ++dtypes[tensor.dtype];
    if (tensor.placeholder) (tensor.entries.empty() ? missing : xl).push_back(tensor.name);
    loads_as_zeros |= tensor.placeholder && tensor.entries.empty() && tensor.device != "meta" && !model.compiled;
    if (!tensor.shares_storage_with.empty()) shared.push_back(tensor.name + " with " + tensor.shares_storage_with);
  }
  field("weights", model.tensors.empty() ? "none"
                                         : fmt::format("{}: {}; {}", bytes_text(model.weight_bytes),
                                                       tally_text(kinds, true), tally_text(dtypes, false)));
  if (!shared.empty()) field("shared", listed(shared, kNamesShown));
  if (!xl.empty())
    field("xl", fmt::format("{}, which PyTorch sees after 'pt2 materialize': {}", counted(xl.size(), "tensor"),
                            listed(xl, kNamesShown)));
  if (!in_archive && missing.empty()) return;
  field("missing", missing.empty() ? "nothing"
                                   : fmt::format("{}{}: {}", counted(missing.size(), "placeholder"),
                                                 loads_as_zeros ? ", which PyTorch silently loads as zeros" : "",
                                                 listed(missing, kNamesShown)));
}

void print_model(const ModelInfo& model, bool all_ports) {
  const bool exported = !model.schema_version.empty();
  print_line();
  say("{}: {}", model.name,
      !exported                     ? "compiled code"
      : model.torch_version.empty() ? "exported program"
                                    : "exported with PyTorch " + model.torch_version);
  if (const auto& code = model.compiled) {
    field("compiled",
          fmt::format("for {}{}; weights in: {}", code->device, code->target.empty() ? "" : " (" + code->target + ")",
                      code->weight_homes.empty() ? "no file" : listed(code->weight_homes)));
    field("loader", code->loader);
  }
  print_ports("takes", model.inputs, all_ports);
  print_ports("returns", model.outputs, all_ports);
  if (!model.symbols.empty()) field("where", listed(model.symbols, all_ports ? SIZE_MAX : 8));
  if (!exported) return;
  field("graph", fmt::format("{}, {}, on {}", counted(model.node_count, "node"),
                             counted(model.operators.size(), "operator"), listed(model.devices)));
  field("samples", model.sample_inputs == "stand-ins" ? "stand-in zeros" : model.sample_inputs);
}

std::string number_text(const pt2kit::Number& number) {
  return std::visit(
      [](auto value) {
        return std::is_floating_point_v<decltype(value)> ? fmt::format("{:.4g}", static_cast<double>(value))
                                                         : fmt::format("{}", value);
      },
      number);
}

std::string sparkline(const std::vector<uint64_t>& counts) {
  constexpr std::array<std::string_view, 8> kBars = {"▁", "▂", "▃", "▄", "▅", "▆", "▇", "█"};
  std::string line;
  for (const uint64_t count : counts) {
    const double share = static_cast<double>(count) / static_cast<double>(std::ranges::max(counts));
    line += count == 0 ? "·" : kBars[static_cast<size_t>(share * (kBars.size() - 1))];
  }
  return line;
}

void print_tensors(const ModelInfo& model) {
  Table table("llllrll", {"tensor", "kind", "dtype", "shape", "size", "device", ""});
  std::vector<std::string> notes;
  for (const TensorInfo& tensor : model.tensors) {
    const std::string state = tensor.xl                            ? "xl"
                              : tensor.placeholder                 ? "missing"
                              : !tensor.scheme.empty()             ? "quantized"
                              : tensor.shares_storage_with.empty() ? ""
                                                                   : "shared";
    table.add({tensor.name, tensor.kind, tensor.dtype, shape_text(tensor.shape), bytes_text(tensor.bytes),
               tensor.device, state});
    if (!tensor.note.empty()) notes.push_back(tensor.name + ": " + tensor.note);
  }
  print_line();
  table.print();
  for (const std::string& note : notes) print_wrapped("  * ", note);
}

void print_stats(const ModelInfo& model) {
  Table table("lrrrrrrrl", {"tensor", "min", "max", "mean", "std", "nan", "inf", "zeros", "magnitudes"});
  for (const TensorInfo& tensor : model.tensors) {
    if (!tensor.stats) {
      table.add({tensor.name, "-"});
      continue;
    }
    const pt2kit::TensorStats& stats = *tensor.stats;
    table.add({tensor.name, number_text(stats.min), number_text(stats.max), fmt::format("{:.3g}", stats.mean),
               fmt::format("{:.3g}", stats.deviation), std::to_string(stats.nan), std::to_string(stats.infinite),
               std::to_string(stats.zeros), sparkline(stats.histogram)});
  }
  print_line();
  table.print();
  print_line("  Magnitudes: one bar for each power of two, up to the largest value. A dash: no values to read.");
}

void print_graphs(const ModelInfo& model) {
  for (const pt2kit::GraphInfo& graph : model.graphs) {
    print_line();
    print_line(graph.name.empty() ? "  graph" : "  subgraph " + graph.name);
    for (const std::string& line : graph.lines) print_record("    " + line);
  }
  if (model.operators.empty()) return;
  std::vector<std::pair<std::string, uint64_t>> operators(model.operators.begin(), model.operators.end());
  std::ranges::stable_sort(operators, std::greater<>(), &std::pair<std::string, uint64_t>::second);
  Table table("lr", {"operator", "calls"});
  for (const auto& [name, count] : operators) table.add({name, count_text(count)});
  print_line();
  table.print();
}

void print_versions(const std::vector<pt2kit::VersionInfo>& versions) {
  constexpr size_t kMostRows = 20;
  Table table("lrlrrl", {"version", "entry", "published (UTC)", "delta", "snapshot", ""});
  const auto size_text = [](uint64_t bytes) { return bytes == 0 ? "-" : bytes_text(bytes); };
  for (const pt2kit::VersionInfo& version : std::span(versions).last(std::min(versions.size(), kMostRows)))
    table.add({version.version, std::to_string(version.number), pt2kit::short_time(version.time),
               size_text(version.delta_bytes), size_text(version.snapshot_bytes), pt2kit::remarks_text(version)});
  print_line();
  table.print();
  if (versions.size() > kMostRows)
    say("  and {} before these, back to {}, which --json lists", count_text(versions.size() - kMostRows),
        versions.front().version);
}

void print_tags(const pt2kit::InspectReport& report) {
  constexpr size_t kMostRows = 10;
  std::vector<std::string> tags;
  for (const pt2kit::VersionInfo& version : report.versions) {
    for (const std::string& tag : version.tags) tags.push_back(fmt::format("{} is {}", tag, version.version));
  }
  print_line();
  field("tags", tags.empty() ? "none" : listed(tags));
  Table table("llll", {"tag", "moved to", "moved (UTC)", ""});
  const auto& moves = report.tag_history;
  for (const pt2kit::TagMove& move : std::span(moves).last(std::min(moves.size(), kMostRows)))
    table.add({move.tag, move.version.value_or("(deleted)"), pt2kit::short_time(move.time),
               pt2kit::remarks_text({}, move.meta)});
  print_line();
  table.print();
}

}  // namespace

void print_delta(const pt2kit::DeltaInfo& delta, bool every_tensor) {
  constexpr size_t kMostRows = 20;
  if (!delta.base_version.empty()) field("for", "version " + delta.base_version);
  if (!delta.version.empty()) field("gives", "version " + delta.version);
  if (!delta.base_hash.empty()) field("hashes", fmt::format("base {}, result {}", delta.base_hash, delta.result_hash));
  if (!delta.files.empty()) field("files", listed(delta.files, every_tensor ? SIZE_MAX : kNamesShown));
  std::map<std::string, uint64_t> forms;
  Table table("llllrr", {"tensor", "form", "dtype", "shape", "values", "size"});
  size_t rows = 0;
  for (const pt2kit::DeltaTensorInfo& tensor : delta.tensors) {
    ++forms[tensor.form];
    if (!every_tensor && (tensor.form == "unchanged" || ++rows > kMostRows)) continue;
    table.add({tensor.name, tensor.form, tensor.dtype, shape_text(tensor.shape), count_text(tensor.elements),
               bytes_text(tensor.bytes)});
  }
  field("tensors", tally_text(forms, false));
  if (!every_tensor && rows == 0) return;
  print_line();
  table.print();
  if (rows > kMostRows) say("  and {} more, which 'pt2 inspect --tensors' lists", rows - kMostRows);
}

void print_inspection(const std::filesystem::path& path, const pt2kit::InspectReport& report,
                      InspectSections sections) {
  const bool is_archive = report.kind == "archive";
  const bool is_compiled =
      std::ranges::any_of(report.models, [](const ModelInfo& model) { return model.compiled.has_value(); });
  const std::string layout = report.layout == "2.8"    ? ", in the layout of PyTorch 2.8"
                             : report.layout == "2.7-" ? ", in the layout of PyTorch 2.7 and earlier"
                                                       : "";
  const std::string kind = is_compiled             ? "AOTInductor package"
                           : is_archive            ? "PT2 archive"
                           : report.kind == "lora" ? "PEFT LoRA adapter"
                                                   : report.kind;
  say("{}: {}{}, {}{}{}", pt2kit::shown_location(path), report.versions.empty() ? "" : "channel, ", kind,
      bytes_text(report.bytes), layout,
      report.version ? ", version " + *report.version + (report.modified ? " but modified" : "") : "");
  if (!report.other_entries.empty())
    field("also", listed(report.other_entries, sections.tensors ? SIZE_MAX : kNamesShown));
  const bool is_delta = report.delta && report.kind != "checkpoint";
  if (is_delta) print_delta(*report.delta, sections.tensors);
  for (const ModelInfo& model : report.models) {
    if (is_archive) print_model(model, sections.graph);
    if (!is_archive && !model.name.empty()) {
      print_line();
      say("{}:", model.name);
    }
    if (!is_delta) print_weights(model, is_archive);
    if (sections.tensors && !is_delta) print_tensors(model);
    if (sections.stats) print_stats(model);
    if (sections.graph) print_graphs(model);
  }
  if (!report.versions.empty()) print_versions(report.versions);
  if (!report.tag_history.empty()) print_tags(report);
}

}  // namespace pt2
