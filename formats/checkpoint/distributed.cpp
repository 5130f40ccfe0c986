#include <algorithm>
#include <map>
#include <unordered_map>
#include "formats/checkpoint/checkpoint.h"
#include "formats/support/fail.h"
#include "formats/support/limits.h"
#include "formats/support/text.h"
#include "formats/torch/subclass.h"

namespace pt2kit {
namespace {

template <typename Visit>
void for_each_pair(const PickleValue& dict, const Visit& visit) {
  if (!dict.members.empty() && !dict.members_are_pairs) fail_invalid("a dictionary was expected");
  for (size_t i = 0; i + 1 < dict.members.size(); i += 2) visit(*dict.members[i], *dict.members[i + 1]);
}

const PickleValue& field(const PickleValue& object, std::string_view name) {
  const PickleValue* found = object.find(name);
  if (found == nullptr) fail_invalid("it is not the metadata of torch.distributed.checkpoint: {} is missing", name);
  return *found;
}

Shape read_size(const PickleValue& size) {
  Shape shape;
  for (const PickleValue* item : (size.calls("torch", "Size") ? *size.items[1]->as_sequence(1)[0] : size).as_sequence())
    shape.push_back(item->as_integer());
  element_count(shape);
  return shape;
}

/// A tensor of the checkpoint, which flattens nested dictionaries into dotted keys.
struct Listed {
  std::string key;
  std::string name;  // The tensor's name in its own dictionary.
  const PickleValue* record;
};

/// The dictionaries that hold tensors, by the keys that lead to them, and the keys of the optimizers.
struct Dictionaries {
  std::map<std::string, std::vector<Listed>> tensors;
  std::vector<std::string> optimizers;
};

Dictionaries unflatten(const PickleValue& metadata) {
  std::unordered_map<std::string_view, const PickleValue*> paths;
  if (const PickleValue* planned = metadata.find("planner_data"))
    for_each_pair(*planned, [&](const PickleValue& key, const PickleValue& path) { paths.emplace(key.text, &path); });
  Dictionaries found;
  for_each_pair(field(metadata, "state_dict_metadata"), [&](const PickleValue& key, const PickleValue& record) {
    std::vector<std::string> path;
    if (!paths.contains(key.as_text())) path.push_back(key.text);
    for (const PickleValue* segment : path.empty() ? paths.at(key.text)->as_sequence(1) : std::vector<PickleValue*>()) {
      if (segment->text == "param_groups") found.optimizers.push_back(join(path, "."));
      path.push_back(segment->kind == PickleValue::Kind::text ? segment->text : std::to_string(segment->integer));
    }
    std::string name = std::move(path.back());
    path.pop_back();
    if (record.find("chunks") != nullptr)
      found.tensors[join(path, ".")].push_back({key.text, std::move(name), &record});
  });
  return found;
}

const std::vector<Listed>& choose_dictionary(const Dictionaries& found, const std::string& key) {
  if (const auto named = found.tensors.find(key == "." ? "" : key); !key.empty() && named != found.tensors.end())
    return named->second;
  // One --key serves all sources, so a plain state dict among them is taken as it is.
  if (found.tensors.size() == 1 && found.tensors.contains("")) return found.tensors.at("");
  std::vector<std::string> candidates;
  for (const auto& [path, tensors] : found.tensors) {
    const auto is_around = [&path = path](const std::string& optimizer) { return is_within(path, optimizer); };
    const auto is_scalar = [](const Listed& item) {
      return element_count(read_size(field(*item.record, "size"))) <= 1;
    };
    if (std::ranges::none_of(found.optimizers, is_around) && !std::ranges::all_of(tensors, is_scalar))
      candidates.push_back(path.empty() ? "." : path);
  }
  if (candidates.empty()) fail_invalid("it holds no dictionary of named tensors");
  if (key.empty() && candidates.size() == 1) return found.tensors.at(candidates[0] == "." ? "" : candidates[0]);
  (key.empty() ? fail_usage : fail_not_found)(
      "{}; choose with --key among: {}",
      key.empty() ? "it holds several state dicts" : fmt::format("it has no state dict at '{}'", key),
      printable(first_few(candidates)));
}

/// Finds the pieces of tensors. Each is a `torch.save` file inside the file of the rank that wrote it.
class PieceReader {
 public:
  PieceReader(const PickleValue& metadata, Path folder, Reading reading)
      : folder_(std::move(folder)), reading_(reading) {
    for_each_pair(field(metadata, "storage_data"), [&](const PickleValue& index, const PickleValue& record) {
      if (const PickleValue* origin = index.find("offset"))
        records_[{field(index, "fqn").as_text(), read_size(*origin)}] = &record;
    });
  }

  NamedTensor read(const Listed& listed) {
    const PickleValue& properties = field(*listed.record, "properties");
    const bool has_tuple = properties.state != nullptr && properties.state->kind == PickleValue::Kind::tuple;
    const std::string dtype_name(
        leaf_name((has_tuple ? *properties.state->as_sequence(1)[0] : field(properties, "dtype")).global_name()));
    const auto dtype = find_dtype(&DTypeInfo::name, dtype_name);
    NamedTensor item{listed.name, {dtype.value_or(DType::uint8), read_size(field(*listed.record, "size")), {}}};
    if (!dtype) {
      item.unreadable = fmt::format("of dtype {}, which this pt2kit does not know", dtype_name);
      item.unknown_dtype = dtype_name;
      return item;
    }
    for (const PickleValue* chunk : field(*listed.record, "chunks").as_sequence()) {
      const Shape sizes = read_size(field(*chunk, "sizes"));
      if (element_count(sizes) > 0)
        item.tensor.pieces.push_back(read_piece(listed.key, item.tensor, read_size(field(*chunk, "offsets")), sizes));
    }
    check_cover(item.tensor);
    return item;
  }

 private:
  Piece read_piece(const std::string& key, const Tensor& whole, const Shape& origin, const Shape& sizes) {
    bool fits = origin.size() == whole.shape.size() && sizes.size() == origin.size();
    for (size_t axis = 0; fits && axis < sizes.size(); ++axis) fits = origin[axis] <= whole.shape[axis] - sizes[axis];
    const auto record = records_.find({key, origin});
    if (!fits || record == records_.end())
      fail_damaged("its piece at {} is out of place or missing", shape_text(origin));
    if (record->second->find("transform_descriptors") != nullptr)
      fail_invalid("it was saved through an extension, such as compression, which pt2kit does not read");
    const auto number = [&](const char* name) {
      return static_cast<uint64_t>(field(*record->second, name).as_integer());
    };
    const Bytes& file = open(field(*record->second, "relative_path").as_text());
    const TorchFile saved = read_torch_file(slice(file, number("offset"), number("length")), reading_.audit);
    const auto trained = as_trained_tensor(*saved.pickle.root);
    const PickledTensor* const tensor = trained ? &trained->local : nullptr;
    if (tensor == nullptr || tensor->storage_id == nullptr || !tensor->meta.opaque.empty() ||
        tensor->meta.dtype != whole.dtype || tensor->meta.layout.shape != sizes)
      fail_damaged("{} does not hold the piece that the metadata describes; is it from another run?", file->name());
    Piece piece = saved.values_of(*tensor).pieces[0];
    piece.origin = origin;
    return piece;
  }

  const Bytes& open(const std::string& name) {
    Bytes& file = files_[name];
    if (file) return file;
    if (!stays_inside(name)) fail_invalid("{} lies outside the checkpoint's folder", printable(name));
    if (!reading_.files.is_present(folder_ / name)) fail_damaged("the file {} is missing", printable(name));
    return file = reading_.files.open(folder_ / name);
  }

  Path folder_;
  Reading reading_;
  std::map<std::pair<std::string, Shape>, const PickleValue*> records_;
  std::map<std::string, Bytes> files_;
};

}  // namespace

TensorSet read_distributed(const ByteSource& index, const CheckpointOptions& options) {
  const std::string text = index.read_all(limits::kPickleBytes);
  return in_context(index.name(), [&] {
    std::string_view rest = text;
    const Pickle pickle = read_pickle(rest);
    const Dictionaries dictionaries = unflatten(*pickle.root);
    const std::vector<Listed>& chosen = choose_dictionary(dictionaries, options.key);
    check_tensor_count(chosen.size());
    PieceReader reader(*pickle.root, parent_folder(index.name()), options.reading);
    TensorSet set{index.name(), {}};
    for (const Listed& listed : chosen)
      set.tensors.push_back(in_context(printable(listed.key), [&] { return reader.read(listed); }));
    return set;
  });
}

}  // namespace pt2kit
