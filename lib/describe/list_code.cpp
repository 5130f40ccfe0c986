#include "formats/io/sniff.h"
#include "formats/support/fail.h"
#include "formats/support/limits.h"
#include "formats/support/text.h"
#include "formats/torch/torch_file.h"
#include "lib/describe/checks.h"

namespace pt2kit {
namespace {

bool is_plain_import(const std::string& name) {
  if (parent_module(name) == "torch" &&
      (find_dtype(&DTypeInfo::name, leaf_name(name)) || find_dtype(&DTypeInfo::storage_class, leaf_name(name))))
    return true;
  static const std::set<std::string> plain = {"collections.OrderedDict",
                                              "_codecs.encode",
                                              "torch.Size",
                                              "torch.device",
                                              "torch.storage.UntypedStorage",
                                              "torch._utils._rebuild_tensor",
                                              "torch._utils._rebuild_tensor_v2",
                                              "torch._utils._rebuild_tensor_v3",
                                              "torch._utils._rebuild_parameter",
                                              "torch._utils._rebuild_meta_tensor_no_storage",
                                              "torch._export.serde.serialize._reconstruct_fake_tensor"};
  return plain.contains(name);
}

/// The entries that some PyTorch loader would unpickle.
std::set<std::string> pickled_entries(const Archive& archive, const std::vector<size_t>& models) {
  std::set<std::string> names;
  bool has_compiled_code = false;
  std::set<std::string> raw;
  for (const size_t index : models) {
    const Model& model = archive.models[index];
    has_compiled_code |= model.compiled.has_value();
    names.insert(model.inputs_entry);
    names.insert(model.legacy_entries.begin(), model.legacy_entries.end());
    names.insert(fmt::format("{}{}.pt", kConstantsFolder, model.name));
    for (const Weight& weight : model.weights) {
      // For a constant, the name of the entry decides and not the config.
      (weight.is_pickled() || (weight.in_constants() && !weight.path_name.starts_with("tensor_")) ? names : raw)
          .insert(entry_name_of(weight));
    }
  }
  for (const Entry& entry : archive.container.entries) {
    const bool is_data = entry.name.starts_with(kWeightsFolder) || entry.name.starts_with(kConstantsFolder);
    if (has_compiled_code && is_data && !entry.name.ends_with(".json") && !raw.contains(entry.name))
      names.insert(entry.name);
  }
  return names;
}

std::vector<std::string> imports_of(const Entry& entry) {
  std::set<std::string> names;
  const auto read_all_pickles = [&](const std::string& text) {
    std::string_view rest = text;
    for (const std::string& name : read_pickle(rest).imports()) names.insert(name);
  };
  const std::string start = file_start(*entry.bytes);
  if (looks_like_zip(start)) {
    // Every pickle counts, since readers differ on which of two like-named entries they take.
    for (const Entry& inner : read_zip(entry.bytes).entries) {
      if (matches_any({"*.[pP][kK][lL]"}, inner.name)) read_all_pickles(inner.read(limits::kPickleBytes));
    }
  } else if (is_torch_stream(start)) {
    const std::string text = entry.bytes->read_string(0, std::min(entry.bytes->size(), limits::kPickleBytes));
    std::string_view rest = text;
    for (int part = 0; part < 5; ++part) {
      for (const std::string& name : read_pickle(rest).imports()) names.insert(name);
    }
  } else {
    read_all_pickles(entry.read(limits::kPickleBytes));
  }
  return {names.begin(), names.end()};
}

void list_imports(const Entry& entry, bool strict, VerifyReport& report) {
  try {
    for (const std::string& name : imports_of(entry)) {
      const bool plain = report.imports.emplace_back(PickleImport{entry.name, name, is_plain_import(name)}).is_plain;
      if (!plain)
        add_finding(report, strict, entry.name, fmt::format("loading it would import and may call {}", name),
                    "load it only if you trust its source");
    }
  } catch (const Error& error) {
    add_fault(report, entry.name, fmt::format("its pickle cannot be checked: {}", error.what()),
              "do not load it; export the model again");
  }
}

}  // namespace

void list_code(const InputFiles& files, bool strict, VerifyReport& report) {
  for (const Path& path : files.paths()) {
    const Bytes file = files.peek(path);
    const std::string start = file_start(*file);
    report.bytes_checked += file->size();
    const bool is_pickle = path.filename() == ".metadata" || looks_like_zip(start) || is_torch_stream(start);
    if (is_pickle && path.extension() != ".distcp") list_imports({path.string(), file}, strict, report);
  }
}

void list_code(const Archive& archive, const std::vector<size_t>& models, bool strict, VerifyReport& report) {
  const std::set<std::string> pickled = pickled_entries(archive, models);
  for (const Entry& entry : archive.container.entries) {
    if (pickled.contains(entry.name) && entry.bytes->size() > 0) list_imports(entry, strict, report);
    if (matches_any({"*.so", "*.so.*", "*.dll", "*.pyd", "*.dylib", "*.o", "*.cubin", "*.fatbin", "*.hsaco", "*.spv"},
                    entry.name))
      report.libraries.push_back(entry.name);
  }
  std::set<std::string> operators;
  for (const size_t index : models) {
    const auto& program = archive.models[index].program;
    if (!program) continue;
    for (const std::string_view name : program->operators) {
      if (!name.starts_with("aten.")) operators.emplace(name);
    }
  }
  report.custom_operators.assign(operators.begin(), operators.end());
}

}  // namespace pt2kit
