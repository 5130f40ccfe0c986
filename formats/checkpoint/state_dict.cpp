#include <algorithm>
#include <set>

#include <array>
#include <functional>
#include "formats/checkpoint/checkpoint.h"
#include "formats/io/json.h"
#include "formats/support/text.h"
#include "formats/torch/raw_values.h"
#include "formats/torch/subclass.h"

namespace pt2kit {
namespace {

struct StateDictCandidate {
  std::string path;
  const PickleValue* dict = nullptr;
  bool only_tensors = true;
  // The count leaves out scalars and vectors of bytes, which are losses and random states.
  uint64_t weight_elements = 0;
};

bool is_optimizer_state(const PickleValue& dict) {
  for (size_t i = 0; i < dict.members.size(); i += 2) {
    if (dict.members[i]->text == "param_groups") return true;
  }
  return false;
}

bool could_be_weight(const TensorMeta& meta) {
  return !meta.opaque.empty() ||
         (meta.layout.count() > 1 && (meta.dtype != DType::uint8 || meta.layout.shape.size() > 1));
}

/// Finds the dictionaries that map names straight to tensors.
std::vector<StateDictCandidate> find_candidates(const Pickle& pickle, bool skip_optimizers) {
  std::vector<StateDictCandidate> candidates;
  walk_pickle(pickle, [&](const PickleValue& value, const std::string& path) {
    if (as_tensor(value)) return false;
    if (!value.members_are_pairs) return true;
    if (skip_optimizers && is_optimizer_state(value)) return false;
    StateDictCandidate found{path, &value};
    bool has_tensor = false;
    for (size_t i = 0; i < value.members.size(); i += 2) {
      const auto tensor =
          value.members[i]->kind == PickleValue::Kind::text ? as_tensor(*value.members[i + 1]) : std::nullopt;
      has_tensor |= tensor.has_value();
      found.only_tensors &= tensor || value.members[i]->text.ends_with("_extra_state");
      if (tensor && could_be_weight(tensor->meta))
        found.weight_elements += static_cast<uint64_t>(tensor->meta.layout.count());
    }
    if (has_tensor) candidates.push_back(std::move(found));
    return true;
  });
  return candidates;
}

/// Drops the candidates that are a trainer's bookkeeping. A plain value among tensors does not make a candidate
/// bookkeeping.
void drop_bookkeeping(std::vector<StateDictCandidate>& candidates, std::vector<std::string>& warnings) {
  const auto has_weights = [](const StateDictCandidate& candidate) { return candidate.weight_elements > 0; };
  if (std::ranges::any_of(candidates, has_weights)) {
    std::erase_if(candidates, std::not_fn(has_weights));
  } else if (std::ranges::any_of(candidates, &StateDictCandidate::only_tensors)) {
    std::erase_if(candidates, std::not_fn(&StateDictCandidate::only_tensors));
  }
  if (candidates.size() != 2) return;
  // An outer dictionary may hold a few tensors around the state dict, such as class weights beside the epoch.
  const StateDictCandidate& outer = candidates[0];
  const StateDictCandidate& inner = candidates[1];
  if (!is_within(inner.path, outer.path) || outer.weight_elements >= inner.weight_elements) return;
  warnings.push_back(fmt::format("the state dict at '{}' is taken, and not the tensors beside it; --key {} takes those",
                                 inner.path, outer.path.empty() ? "." : outer.path));
  candidates.erase(candidates.begin());
}

const PickleValue& choose_state_dict(const Pickle& pickle, const std::string& key, std::vector<std::string>& warnings) {
  const PickleValue& root = *pickle.root;
  std::vector<StateDictCandidate> candidates = find_candidates(pickle, key.empty());
  if (const auto named = std::ranges::find(candidates, key == "." ? "" : key, &StateDictCandidate::path);
      named != candidates.end() && (!key.empty() || named->only_tensors)) {
    return *named->dict;
  }
  // One --key serves all sources, so a plain state dict among them is taken as it is.
  if (candidates.size() == 1 && candidates[0].path.empty() && candidates[0].only_tensors) return *candidates[0].dict;
  if (key.empty()) {
    drop_bookkeeping(candidates, warnings);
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

/// Whether the value is None, or a container with nothing in it.
bool is_empty(const PickleValue& value) {
  using enum PickleValue::Kind;
  const bool is_container = std::ranges::count(std::array{tuple, list, dict, set, bytes, text}, value.kind) > 0;
  if (value.calls("collections", "OrderedDict")) return value.members.empty();
  return value.kind == none || (is_container && value.items.empty() && value.members.empty() && value.text.empty());
}

/// Says where each tensor of one rank's file lies in its whole, as a distributed checkpoint in safetensors does.
void record_rank_parts(TensorSet& set, const std::map<std::string, TrainedTensor>& parts) {
  Json origins = Json::object();
  Json shapes = Json::object();
  for (const NamedTensor& item : set.tensors) {
    const auto part = parts.find(item.name);
    const bool is_part = part != parts.end();
    add_member(origins, item.name,
               {{"saved_offsets", is_part ? part->second.origin : Shape(item.tensor.shape.size())}});
    add_member(shapes, item.name, is_part ? part->second.whole_shape.value_or(Shape()) : item.tensor.shape);
  }
  set.metadata[kShardingKey] = dump_json(origins);
  set.metadata[kWholeShapesKey] = dump_json(shapes);
  set.metadata[kReplicasKey] = "1";
}

/// Returns nothing if the value is neither a tensor nor a sequence that holds one. A DTensor is added to `parts`.
std::optional<NamedTensor> read_member(const TorchFile& torch, const std::string& name, const PickleValue& value,
                                       RawValues& raw, std::map<std::string, TrainedTensor>& parts) {
  if (const auto trained = in_context(printable(name), [&] { return as_trained_tensor(value); })) {
    if (trained->whole_shape) parts.emplace(name, *trained);
    const PickledTensor* const tensor = &trained->local;
    NamedTensor item{.name = name,
                     .tensor = {tensor->meta.dtype, tensor->meta.layout.shape, {}},
                     .unreadable = tensor->meta.opaque,
                     .unknown_dtype = tensor->meta.unknown_dtype};
    if (!item.unreadable.empty()) {
      item.raw = raw.of(value);
    } else if (tensor->storage_id != nullptr) {
      item.tensor = torch.values_of(*tensor);
    } else if (item.tensor.count() > 0) {
      item.unreadable = kNoValues;
    }
    return item;
  }
  if (value.kind != PickleValue::Kind::tuple && value.kind != PickleValue::Kind::list) return std::nullopt;
  std::vector<Bytes> bytes = raw.of(value);
  if (bytes.size() == 1) return std::nullopt;
  return NamedTensor{.name = name,
                     .tensor = {},
                     .unreadable = "a tuple or list of tensors",
                     .raw = std::move(bytes),
                     .unknown_dtype = "object"};
}

}  // namespace

TensorSet read_state_dict(const TorchFile& torch, const std::string& key) {
  return in_context(torch.file->name(), [&] {
    TensorSet set{torch.file->name(), {}};
    const PickleValue& dict = choose_state_dict(torch.pickle, key, set.warnings);
    check_tensor_count(dict.members.size() / 2);
    RawValues raw(torch);
    std::set<std::string_view> seen;
    std::map<std::string, TrainedTensor> rank_parts;
    for (size_t i = 0; i < dict.members.size(); i += 2) {
      const PickleValue& name = *dict.members[i];
      const bool is_named = name.kind == PickleValue::Kind::text;
      if (const auto whole = is_named ? as_torchao_tensor(*dict.members[i + 1]) : std::nullopt) {
        if (!seen.insert(name.text).second) fail_invalid("the name {} appears twice", printable(name.text));
        for (const auto& [attribute, part] : whole->parts)
          set.tensors.push_back({torchao_part_name(name.text, attribute), torch.values_of(part)});
        set.metadata[name.text] = whole->description;
        continue;
      }
      auto item = is_named ? read_member(torch, name.text, *dict.members[i + 1], raw, rank_parts) : std::nullopt;
      if (item && !seen.insert(name.text).second) fail_invalid("the name {} appears twice", printable(name.text));
      if (item) set.tensors.push_back(std::move(*item));
      if (!item && !is_empty(*dict.members[i + 1]))
        set.non_tensors.push_back(is_named ? name.text : std::to_string(name.integer));
    }
    if (!rank_parts.empty()) record_rank_parts(set, rank_parts);
    for (std::string& warning : set.warnings) warning.insert(0, set.name + ": ");
    return set;
  });
}

}  // namespace pt2kit
