#include "lib/open/other_files.h"

#include <algorithm>
#include <set>
#include "formats/support/limits.h"
#include "formats/support/text.h"

namespace pt2kit {

OtherFiles list_other_files(const InputFiles& inputs, const Checkpoint& checkpoint,
                            const std::function<bool(const Path&)>& skips) {
  const Path top = parent_folder(checkpoint.lead);
  std::set<Path> shards;
  for (const Checkpoint::Shard& shard : checkpoint.shards) shards.insert(shard.name);
  OtherFiles others;
  for (size_t listed = 0; listed <= others.folders.size(); ++listed) {
    const Path folder = listed == 0 ? Path() : others.folders[listed - 1];
    for (const Path& path : inputs.list(listed == 0 ? top : top / folder)) {
      const Path name = folder / path.filename();
      if (others.folders.size() + others.files.size() > limits::kEntries)
        fail_invalid("{} has more files than the limit of {}", top.string(), limits::kEntries);
      if (name == ".git" || name == ".cache") {
        others.left_out.push_back(name.string());
      } else if (!shards.contains(name) && !is_own_file(name.string()) && !skips(name)) {
        (inputs.is_folder(path) ? others.folders : others.files).push_back(name);
      }
    }
  }
  std::ranges::sort(others.folders);
  std::ranges::sort(others.files);
  return others;
}

}  // namespace pt2kit
