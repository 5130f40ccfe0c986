#pragma once

#include "pt2kit/changes.h"
#include "pt2kit/error.h"
#include "pt2kit/execution.h"

namespace pt2kit {

/// Where a model's weights come from, and where they go. `strict` also refuses any source tensor that is left unused,
/// and any tensor of the archive that is left as it was.
struct MaterializeOptions : ValueRules {
  std::string model;
  /// The sources of the weights. If several have a tensor, the later source wins.
  std::vector<std::filesystem::path> weights;
  NameRules names;
  /// "cpu", "cuda" or "cuda:N". Empty leaves tensors where the graph expects them.
  std::string device;
  /// Pairs of a model's name, a module prefix or a saved device, and the device that it goes to.
  std::vector<std::pair<std::string, std::string>> place;
  /// Replaces the sample inputs: a `torch.save` file, or safetensors with the flattened inputs as "0", "1" and so on.
  /// A resident model holds no inputs.
  std::filesystem::path inputs;
  /// Globs for placeholders that become zeros unless a source fills them.
  std::vector<std::string> zeros = {};
  /// The version to record for the result.
  std::string version = {};
};

/// Writes a self-contained archive that PyTorch loads straight onto the chosen devices. `output` may be `archive`.
PT2KIT_API ChangeReport materialize(const std::filesystem::path& archive, const std::filesystem::path& output,
                                    const MaterializeOptions& options = {}, const Execution& execution = {});

}  // namespace pt2kit
