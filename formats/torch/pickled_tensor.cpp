#include "formats/torch/pickled_tensor.h"

#include <algorithm>

#include "formats/support/limits.h"
#include "formats/support/text.h"
#include "formats/torch/records.h"

namespace pt2kit {
namespace {

using Kind = PickleValue::Kind;

Shape pickled_sizes(const PickleValue& value) {
  const PickleValue& sequence = value.calls("torch", "Size") ? *value.items[1]->as_sequence(1)[0] : value;
  if (sequence.as_sequence().size() > limits::kRank)
    fail_invalid("a tensor's rank is past the limit of {}", limits::kRank);
  Shape sizes;
  for (const PickleValue* size : sequence.as_sequence()) sizes.push_back(size->as_integer());
  return sizes;
}

void set_dtype(TensorMeta& meta, std::string_view DTypeInfo::* column, const PickleValue& global) {
  const std::string name(leaf_name(global.global_name()));
  const auto dtype = find_dtype(column, name);
  meta.dtype = dtype.value_or(DType::uint8);
  if (dtype) return;
  meta.unknown_dtype = name;
  meta.opaque = fmt::format("of type {}, which this pt2kit does not know", name);
}

PickledTensor read_stored_tensor(const PickleValue& arguments, bool names_dtype) {
  const auto& items = arguments.as_sequence(names_dtype ? 7 : 4);
  if (items[0]->kind != Kind::persistent || items[0]->items[0]->kind != Kind::tuple)
    fail_invalid("a pickled tensor has no storage");
  PickledTensor tensor;
  tensor.storage_id = items[0]->items[0];
  const auto& id = tensor.storage_id->as_sequence(5);
  set_dtype(tensor.meta, names_dtype ? &DTypeInfo::name : &DTypeInfo::storage_class, names_dtype ? *items[6] : *id[1]);
  tensor.meta.layout = {pickled_sizes(*items[2]), pickled_sizes(*items[3]), items[1]->as_integer()};
  tensor.meta.device = parse_device(id[3]->as_text()).value_or(Device{id[3]->text});
  tensor.meta.requires_grad = items.size() > 4 && items[4]->integer != 0;
  const size_t flags = names_dtype ? 7 : 6;
  if (items.size() > flags && !items[flags]->members.empty())
    tensor.meta.opaque = "a lazily negated or conjugated view";
  if (id.size() > 5 && id[5]->kind != Kind::none) tensor.meta.opaque = "a view of a storage, from before PyTorch 0.4";
  return tensor;
}

PickledTensor read_fake_tensor(const PickleValue& arguments) {
  const auto& items = arguments.as_sequence(2);
  // Protocol 2 has no bytes, and spells them as a call that encodes a string.
  const PickleValue& text = items[0]->calls("_codecs", "encode") ? *items[0]->items[1]->as_sequence(1)[0] : *items[0];
  const Json record = parse_json(text.text, "a fake tensor");
  return {reading_json("a fake tensor", [&] { return read_tensor_meta(record); }), items[1]->integer != 0};
}

std::optional<PickledTensor> read_rebuild(const PickleValue& callable, const PickleValue& arguments, int depth) {
  if (callable.kind != Kind::global || !callable.text.starts_with("torch.") || depth > 4) return std::nullopt;
  const std::string name = callable.global_name();
  if (name == "torch._utils._rebuild_tensor" || name == "torch._utils._rebuild_tensor_v2")
    return read_stored_tensor(arguments, false);
  if (name == "torch._utils._rebuild_tensor_v3") return read_stored_tensor(arguments, true);
  if (name == "torch._export.serde.serialize._reconstruct_fake_tensor") return read_fake_tensor(arguments);
  if (name == "torch._utils._rebuild_parameter" || name == "torch._utils._rebuild_parameter_with_state") {
    const auto& items = arguments.as_sequence(2);
    auto tensor = items[0]->kind == Kind::reduce ? read_rebuild(*items[0]->items[0], *items[0]->items[1], depth + 1)
                                                 : std::nullopt;
    if (!tensor) fail_invalid("a pickled parameter holds no tensor");
    tensor->is_parameter = true;
    tensor->meta.requires_grad = items[1]->integer != 0;
    return tensor;
  }
  if (name == "torch._tensor._rebuild_from_type_v2") {
    const auto& items = arguments.as_sequence(3);
    PickledTensor tensor = read_rebuild(*items[0], *items[2], depth + 1).value_or(PickledTensor{});
    const std::string type = items[1]->global_name();
    if (type != "torch.Tensor") tensor.meta.opaque = fmt::format("a tensor subclass ({})", type);
    return tensor;
  }
  PickledTensor tensor;
  if (name == "torch._utils._rebuild_meta_tensor_no_storage") {
    const auto& items = arguments.as_sequence(4);
    set_dtype(tensor.meta, &DTypeInfo::name, *items[0]);
    tensor.meta.layout = {pickled_sizes(*items[1]), pickled_sizes(*items[2])};
    tensor.meta.device = {"meta"};
    tensor.meta.requires_grad = items[3]->integer != 0;
  } else if (name == "torch._utils._rebuild_wrapper_subclass") {
    const auto& items = arguments.as_sequence(4);
    set_dtype(tensor.meta, &DTypeInfo::name, *items[1]);
    tensor.meta.layout = {pickled_sizes(*items[2]), pickled_sizes(*items[3])};
    tensor.meta.opaque = "a tensor subclass";
  } else if (name.starts_with("torch._utils._rebuild_")) {
    tensor.meta.unknown_dtype = "unknown";
    tensor.meta.opaque = fmt::format("a special tensor ({})", leaf_name(name));
  } else {
    return std::nullopt;
  }
  return tensor;
}

class PickleWalker {
 public:
  PickleWalker(const Pickle& pickle, const std::function<bool(PickleValue&, const std::string&)>& visit)
      : visit_(visit), most_visits_(limits::kPickleSharing * (pickle.reference_count() + 100)) {}

  void walk(PickleValue& value, const std::string& path) {
    // Shared objects let a small file describe a vast tree.
    if (++visits_ > most_visits_)
      fail_invalid("the pickle shares its objects past the limit of {} uses for each", limits::kPickleSharing);
    if (std::ranges::find(open_, &value) != open_.end()) return;
    if (open_.size() > limits::kNesting) fail_invalid("the pickle nests deeper than the limit of {}", limits::kNesting);
    if (path.size() > limits::kNameBytes)
      fail_invalid("a name in the pickle is longer than the limit of {} bytes", limits::kNameBytes);
    if (!visit_(value, path)) return;
    open_.push_back(&value);
    const auto below = [&](std::string_view key) {
      return path.empty() ? std::string(key) : fmt::format("{}.{}", path, key);
    };
    for (size_t i = 0; i < value.items.size(); ++i)
      walk(*value.items[i], value.kind == Kind::tuple ? below(std::to_string(i)) : path);
    for (size_t i = 0; i < value.members.size(); ++i) {
      std::string key = std::to_string(i);
      if (value.members_are_pairs) {
        const PickleValue& named = *value.members[i++];
        key = named.kind == Kind::text ? named.text.substr(0, limits::kNameBytes + 1) : std::to_string(named.integer);
      }
      walk(*value.members[i], below(key));
    }
    if (value.state != nullptr) walk(*value.state, path);
    open_.pop_back();
  }

 private:
  const std::function<bool(PickleValue&, const std::string&)>& visit_;
  std::vector<const PickleValue*> open_;
  uint64_t most_visits_;
  uint64_t visits_ = 0;
};

}  // namespace

std::optional<PickledTensor> as_tensor(const PickleValue& value) {
  if (value.kind != Kind::reduce) return std::nullopt;
  return read_rebuild(*value.items[0], *value.items[1], 0);
}

uint64_t storage_element_bytes(const PickleValue& storage_id) {
  const std::string type = storage_id.as_sequence(5)[1]->global_name();
  if (leaf_name(type) == "QInt32Storage") return 4;
  return size_of(find_dtype(&DTypeInfo::storage_class, leaf_name(type)).value_or(DType::uint8));
}

PickleValue* pickle_tensor(Pickle& pickle, const TensorMeta& meta, const std::string& key, uint64_t storage_bytes) {
  const auto sizes = [&](const Shape& values) {
    std::vector<PickleValue*> items;
    for (const int64_t value : values) items.push_back(pickle.integer(value));
    return pickle.tuple(std::move(items));
  };
  const std::string_view storage_class = info(meta.dtype).storage_class;
  const bool typed = !storage_class.empty();
  PickleValue* id =
      pickle.tuple({pickle.text("storage"),
                    typed ? pickle.global("torch", storage_class) : pickle.global("torch.storage", "UntypedStorage"),
                    pickle.text(key), pickle.text(meta.device.text()),
                    pickle.integer(static_cast<int64_t>(storage_bytes / (typed ? size_of(meta.dtype) : 1)))});
  std::vector<PickleValue*> arguments{pickle.compound(Kind::persistent, {id}),
                                      pickle.integer(meta.layout.offset),
                                      sizes(meta.layout.shape),
                                      sizes(meta.layout.strides),
                                      pickle.boolean(meta.requires_grad),
                                      pickle.call("collections", "OrderedDict", {})};
  if (!typed) arguments.push_back(pickle.global("torch", name_of(meta.dtype)));
  return pickle.call("torch._utils", typed ? "_rebuild_tensor_v2" : "_rebuild_tensor_v3", std::move(arguments));
}

void walk_pickle(const Pickle& pickle, const std::function<bool(PickleValue&, const std::string&)>& visit) {
  PickleWalker(pickle, visit).walk(*pickle.root, "");
}

}  // namespace pt2kit
