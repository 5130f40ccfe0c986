#include "formats/support/fail.h"
#include "lib/describe/checks.h"

namespace pt2kit {
namespace {

constexpr std::string_view kExportAgain = "export the model again";

class ModelChecker {
 public:
  ModelChecker(const Archive& archive, const Model& model, VerifyReport& report)
      : archive_(archive), model_(model), report_(report) {}

  void check_weights() {
    std::unordered_map<size_t, const Weight*> first_user;
    for (const Weight& weight : model_.weights) {
      if (weight.is_missing() && weight.takers == Weight::Takers::code_only) {
        add(false, weight.name, "the package was compiled without its values",
            "pass them to load_constants() after loading");
      } else if (weight.is_missing()) {
        add(true, weight.name,
            weight.meta.device.is_meta() ? "an unfilled placeholder"
                                         : "an unfilled placeholder, which PyTorch loads as zeros",
            "fill it with 'pt2 materialize --weights'");
      } else if (weight.is_placeholder()) {
        add(false, weight.name, "its values are xl weights, which PyTorch does not load",
            "run 'pt2 materialize' before loading it there");
      }
      if (weight.is_tensor() && !weight.meta.unknown_dtype.empty())
        add(false, weight.name, "its values are not checked: it is " + weight.meta.opaque, "upgrade pt2kit");
      if (weight.in_constants() && weight.is_tensor() && model_.legacy_entries.empty() &&
          !weight.path_name.starts_with("tensor_")) {
        add(true, weight.name, "the name of its entry does not begin with tensor_, so PyTorch refuses it",
            kExportAgain);
      }
      if (weight.views.empty() || weight.is_placeholder() || weight.byte_count() == 0 ||
          !archive_.storages[weight.views[0].storage].is_whole_entry() || weight.takers == Weight::Takers::code_only)
        continue;
      const Weight& first = *first_user.emplace(weight.views[0].storage, &weight).first->second;
      if (first.meta.dtype != weight.meta.dtype) {
        add(true, weight.name,
            fmt::format("it shares storage with {}, and PyTorch would load it as {}", first.name,
                        name_of(first.meta.dtype)),
            "clone one of them before exporting");
      }
    }
    for (const std::string& name : model_.unmatched_xl)
      add(true, name, "an xl weight that matches no placeholder", "rename or remove it");
  }

  void check_graph(const Program& program) {
    if (program.schema_major == kKnownSchemaMajor && program.schema_minor > kKnownSchemaMinor) {
      add(false, "the graph",
          fmt::format("schema {}.{} is newer than {}.{}, the last that this pt2kit knows", program.schema_major,
                      program.schema_minor, kKnownSchemaMajor, kKnownSchemaMinor),
          "upgrade pt2kit");
    }
    std::set<std::string_view> listed;
    for (const Weight& weight : model_.weights) {
      listed.insert(weight.graph_name());
      const auto input = program.weights.find(weight.name);
      if (input == program.weights.end() || !weight.meta.opaque.empty()) continue;
      const TensorMeta expected = program.meta_of(input->second.value);
      if (expected.dtype != weight.meta.dtype || expected.layout.shape != weight.meta.layout.shape) {
        add(true, weight.name,
            fmt::format("the graph expects {} {}, and the config says {} {}", expected.dtype_name(),
                        shape_text(expected.layout.shape), weight.meta.dtype_name(),
                        shape_text(weight.meta.layout.shape)),
            kExportAgain);
      } else if (!weight.is_placeholder() && expected.device != weight.meta.device) {
        add(true, weight.name,
            fmt::format("the graph expects it on {}, and the config says {}", expected.device.text(),
                        weight.meta.device.text()),
            "run 'pt2 materialize --device'");
      }
    }
    for (const auto& [name, weight] : std::map(program.weights.begin(), program.weights.end())) {
      if (!listed.contains(name))
        add(true, std::string(name), "the graph takes it, and no config lists it", kExportAgain);
    }
    if (!archive_.container.find(model_.inputs_entry))
      add(true, model_.inputs_entry, "the entry is missing, and PyTorch always reads it", kExportAgain);
    if (archive_.provenance.stand_in_inputs.contains(model_.name))
      add(false, "the sample inputs", "they are stand-in zeros", "give real ones with 'pt2 materialize --inputs'");
  }

  void check_device(const Device& target) {
    const std::string remedy = fmt::format("run 'pt2 materialize --device {}'", target.text());
    if (model_.compiled && model_.compiled->device != target.type) {
      add(true, "the compiled code", fmt::format("it is for {}, not {}", model_.compiled->device, target.text()),
          "compile it again for that device");
    }
    if (!model_.program) return;
    const auto& values = model_.program->values;
    // A GPU model may keep some tensors on the CPU, but one that has nothing on the GPU is a CPU model.
    const bool reaches_target =
        std::ranges::any_of(values, [&](const GraphValue& value) { return value.device() == target; });
    const auto is_wrong = [&](const Device& device) {
      return device != target && !(device.is_cpu() && reaches_target);
    };
    for (const Weight& weight : model_.weights) {
      if (weight.is_tensor() && !weight.is_placeholder() && is_wrong(weight.meta.device))
        add(true, weight.name, fmt::format("it is on {}, not {}", weight.meta.device.text(), target.text()), remedy);
    }
    if (const auto wrong = std::ranges::find_if(values, is_wrong, &GraphValue::device); wrong != values.end()) {
      add(true, "the graph", fmt::format("it computes on {}, not {}", wrong->device().text(), target.text()), remedy);
    }
  }

 private:
  void add(bool is_fault, const std::string& subject, std::string problem, std::string_view remedy) {
    add_finding(report_, is_fault, archive_.models.size() > 1 ? model_.name + ":" + subject : subject,
                std::move(problem), remedy);
  }

  const Archive& archive_;
  const Model& model_;
  VerifyReport& report_;
};

}  // namespace

void check_model(const Archive& archive, const Model& model, const VerifyOptions& options, VerifyReport& report) {
  ModelChecker checker(archive, model, report);
  checker.check_weights();
  if (model.program) checker.check_graph(*model.program);
  if (!options.device.empty()) checker.check_device(parse_target_device(options.device));
}

}  // namespace pt2kit
