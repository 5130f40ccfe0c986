#include "formats/support/checks.h"

#include <algorithm>
#include <array>

#include "formats/support/fail.h"
#include "formats/support/text.h"

namespace pt2kit {
namespace {

struct CheckInfo {
  std::string_view name;
  std::string_view harmless_if;
};

// The rows are in the order of the enum.
constexpr std::array kChecks = std::to_array<CheckInfo>({
    {"adapter-beside", "the other files are no part of the model"},
    {"adapter-setting", "the setting changes neither the base nor the sum"},
    {"calibration", "the scales of the activations have room for the growth"},
    {"config", "the target's own config and files are right for the new weights"},
    {"erased-adapter", "the part that survives is enough"},
    {"extra-state", "the served model does not depend on these values"},
    {"folded-norm", "the model had no batch norm after these layers"},
    {"folded-scalar", "the package was compiled with joint_graph_constant_folding=False"},
    {"missing-weights", "these weights are meant to stay as they are"},
    {"old-scales", "the codes were made for the scales that the target has"},
    {"other-copies", "nothing loads those copies"},
    {"plain-rounding", "plain rounding of the new weights is accurate enough"},
    {"repeated-adapter", "the weights no longer hold the adapter"},
    {"second-adapter", "the adapter was trained on top of the merged weights"},
    {"shard-copies", "the index names the right copy and no loader will read these shards"},
    {"split-views", "the model does not depend on the sharing"},
    {"transformed", "the new values were transformed in the same way"},
    {"unknown-base", "the weights are the version that the delta was made for"},
    {"unread", "the outputs are not meant to change"},
    {"unused-tensors", "the target is meant to take only the other tensors"},
});
static_assert(kChecks.size() == static_cast<size_t>(Check::unused_tensors) + 1);

}  // namespace

std::string_view name_of(Check check) { return kChecks[static_cast<size_t>(check)].name; }

std::string allow_advice(Check check) {
  const CheckInfo& info = kChecks[static_cast<size_t>(check)];
  return fmt::format("If you know that {}, add --allow {}", info.harmless_if, info.name);
}

void validate_check_names(const std::vector<std::string>& names) {
  for (const std::string& name : names) {
    if (std::ranges::count(kChecks, name, &CheckInfo::name) > 0) continue;
    std::vector<std::string> known;
    for (const CheckInfo& info : kChecks) known.emplace_back(info.name);
    fail_usage("--allow {} names no check; expected one of {}", printable(name), join(known, ", "));
  }
}

}  // namespace pt2kit
