#include <algorithm>
#include <set>

#include "formats/checkpoint/checkpoint.h"
#include "formats/support/fail.h"
#include "formats/support/text.h"

namespace pt2kit {
namespace {

struct StateDictCandidate {
  std::string path;
  const PickleValue* dict;
  bool only_tensors;
};

bool is_optimizer_state(const PickleValue& dict) {
  for (size_t i = 0; i < dict.members.size(); i += 2) {
    if (dict.members[i]->text == "param_groups") return true;
  }
  return false;
}

/// Dictionaries that map names straight to tensors.
std::vector<StateDictCandidate> find_candidates(const Pickle& pickle, bool skip_optimizers) {
  std::vector<StateDictCandidate> candidates;
  walk_pickle(pickle, [&](const PickleValue& value, const std::string& path) {
    if (as_tensor(value)) return false;
    if (!value.members_are_pairs) return true;
    if (skip_optimizers && is_optimizer_state(value)) return false;
    size_t tensors = 0;
    size_t others = 0;
    for (size_t i = 0; i < value.members.size(); i += 2) {
      const std::string& name = value.members[i]->text;
      if (value.members[i]->kind == PickleValue::Kind::text && as_tensor(*value.members[i + 1])) {
        ++tensors;
      } else if (!name.ends_with("_extra_state")) {
        ++others;
      }
    }
    if (tensors > 0) candidates.push_back({path, &value, others == 0});
    return true;
  });
  return candidates;
}

const PickleValue& choose_state_dict(const Pickle& pickle, const std::string& key) {
  const PickleValue& root = *pickle.root;
  std::vector<StateDictCandidate> candidates = find_candidates(pickle, key.empty());
  if (const auto named = std::ranges::find(candidates, key == "." ? "" : key, &StateDictCandidate::path);
      named != candidates.end() && (!key.empty() || named->only_tensors)) {
    return *named->dict;
  }
  // One --key serves all sources, so a plain state dict among them is taken as it is.
  if (candidates.size() == 1 && candidates[0].path.empty() && candidates[0].only_tensors) return *candidates[0].dict;
  if (key.empty()) {
    // A loss or a random state beside the epoch does not make its dictionary a state dict.
    if (std::ranges::any_of(candidates, &StateDictCandidate::only_tensors)) {
      std::erase_if(candidates, [](const StateDictCandidate& candidate) { return !candidate.only_tensors; });
    }
    if (candidates.size() == 1 && root.kind != PickleValue::Kind::new_object) return *candidates[0].dict;
  }
  if (root.kind == PickleValue::Kind::new_object) {
    fail_invalid("it holds a pickled {} object, not a state dict; save model.state_dict() instead",
                 printable(root.items[0]->global_name()));
  }
  if (candidates.empty()) fail_invalid("it holds no dictionary of named tensors");
  std::vector<std::string> paths;
  for (const StateDictCandidate& candidate : candidates) paths.push_back(candidate.path.empty() ? "." : candidate.path);
  (key.empty() ? fail_usage : fail_not_found)(
      "{}; choose with --key among: {}",
      key.empty() ? "it holds several state dicts" : fmt::format("it has no state dict at '{}'", key),
      printable(join(paths, ", ")));
}

}  // namespace

TensorSet read_state_dict(const TorchFile& torch, const std::string& key) {
  return in_context(torch.file->name(), [&] {
    const PickleValue& dict = choose_state_dict(torch.pickle, key);
    check_tensor_count(dict.members.size() / 2);
    TensorSet set{torch.file->name(), {}};
    std::set<std::string_view> seen;
    for (size_t i = 0; i < dict.members.size(); i += 2) {
      const auto tensor = as_tensor(*dict.members[i + 1]);
      if (!tensor || dict.members[i]->kind != PickleValue::Kind::text) continue;
      const std::string& name = dict.members[i]->text;
      if (!seen.insert(name).second) fail_invalid("the name {} appears twice", printable(name));
      NamedTensor item{name, {tensor->meta.dtype, tensor->meta.layout.shape, {}}, tensor->meta.opaque};
      if (item.tensor.count() > 0 && item.unreadable.empty() && tensor->storage_id == nullptr)
        item.unreadable = kNoValues;
      if (item.unreadable.empty() && tensor->storage_id != nullptr) item.tensor = torch.values_of(*tensor);
      set.tensors.push_back(std::move(item));
    }
    return set;
  });
}

}  // namespace pt2kit
