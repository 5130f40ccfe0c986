#include "lib/open/output_guards.h"

#include "formats/checkpoint/scales.h"
#include "formats/pt2/open_source.h"
#include "lib/plan/change_set.h"

namespace pt2kit {

bool is_same_file(const Path& a, const Path& b) {
  if (a.empty() || b.empty()) return false;
  std::error_code error;
  return std::filesystem::equivalent(a, b, error) || std::filesystem::absolute(a, error).lexically_normal() ==
                                                         std::filesystem::absolute(b, error).lexically_normal();
}

void spare_inputs(const Path& output, const std::vector<Path>& inputs, const Path& replaceable) {
  for (const Path& input : inputs) {
    if (is_same_file(output, input) && !is_same_file(output, replaceable))
      fail_usage("the output would replace {}, which it is made from; name another file", input.string());
  }
}

void spare_placeholder_values(const Path& output, const Archive& archive) {
  std::vector<Target> missing = targets_of(archive, archive.select_models({}));
  std::erase_if(missing, [&](Target target) { return !weight_at(archive, target).is_missing(); });
  NameSet held;
  try {
    if (!missing.empty()) held = names_in(open_source(output, {}));
  } catch (const Error&) {
    return;  // It is not there, or holds no weights.
  }
  for (const Target target : missing) {
    if (const std::string label = label_of(archive, target); held.contains(label))
      refuse("{} holds the values of the placeholder {}, which would be lost; name another file", output.string(),
             printable(label));
  }
}

}  // namespace pt2kit
