#include <algorithm>

#include "formats/support/text.h"
#include "formats/torch/subclass.h"

namespace pt2kit {
namespace {

/// The class and the attributes of a pickled tensor subclass.
struct PickledSubclass {
  std::string type = {};
  const PickleValue* attributes = nullptr;
};

PickledSubclass subclass_of(const PickleValue& value) {
  if (!value.calls("torch._tensor", "_rebuild_from_type_v2")) return {};
  const auto& arguments = value.items[1]->as_sequence(4);
  return {arguments[1]->global_name(), arguments[3]};
}

// The result belongs to the pickle, as the argument does.
// NOLINTBEGIN(bugprone-return-const-ref-from-parameter)
const PickleValue& without_float8_wrapper(const PickleValue& value) {
  const auto [type, attributes] = subclass_of(value);
  if (!type.starts_with("torchao.")) return value;
  const PickleValue* inner = type.ends_with(".WeightWithDynamicFloat8CastTensor") ? attributes->find("_tensor")
                             : type.ends_with("TrainingWeightWrapperTensor")      ? attributes->find("_data")
                                                                                  : nullptr;
  return inner != nullptr ? *inner : value;
}
// NOLINTEND(bugprone-return-const-ref-from-parameter)

const PickleValue& attribute_of(const PickleValue& object, std::string_view name) {
  const PickleValue* found = object.find(name);
  if (found == nullptr) fail_invalid("a pickled DTensor lacks {}", name);
  return *found;
}

/// The number of ranks along each axis of a DeviceMesh. Before PyTorch 2.10, the mesh was a tensor of ranks.
Shape sizes_of_mesh(const PickleValue& mesh) {
  if (const PickleValue* ranks = mesh.find("mesh"))
    return as_tensor(*ranks).value_or(PickledTensor()).meta.layout.shape;
  const PickleValue& layout = attribute_of(mesh, "_layout");
  const PickleValue* axes = layout.find("axes");
  Shape sizes;
  for (const PickleValue* axis : (axes != nullptr ? *axes : attribute_of(layout, "shape")).as_sequence()) {
    const PickleValue& size = axes != nullptr ? attribute_of(*axis, "shape") : *axis;
    Shape factors;
    if (size.kind == PickleValue::Kind::integer) factors.push_back(size.integer);
    for (const PickleValue* factor : size.items) factors.push_back(factor->as_integer());
    sizes.push_back(element_count(factors));
  }
  return sizes;
}

/// One axis of a mesh that cuts a tensor as `torch.chunk` does.
struct MeshCut {
  size_t dim;
  int64_t index;
  int64_t count;
  /// The number of parts that later axes of the mesh cut first, as tensor parallelism does before FSDP.
  int64_t split_factor;
};

std::vector<MeshCut> cuts_of(const PickleValue& spec, size_t rank) {
  const PickleValue& mesh = attribute_of(spec, "mesh");
  const Shape sizes = sizes_of_mesh(mesh);
  const auto& coordinates = attribute_of(mesh, "_coordinate_on_dim").as_sequence(sizes.size());
  const auto& placements = attribute_of(spec, "placements").as_sequence();
  if (placements.size() != sizes.size()) fail_invalid("a DTensor's placements do not fit its mesh");
  std::vector<MeshCut> cuts;
  for (size_t axis = 0; axis < sizes.size(); ++axis) {
    const PickleValue& placement = *placements[axis];
    const std::string type(leaf_name(placement.items.empty() ? "" : placement.items[0]->global_name()));
    if (type == "Replicate") continue;
    if (!is_word_of("Shard _StridedShard", type))
      refuse("it is a DTensor with the placement {}, so no rank holds its values; save full_tensor()", printable(type));
    const MeshCut cut{static_cast<size_t>(attribute_of(placement, "dim").as_integer()), coordinates[axis]->as_integer(),
                      sizes[axis], type == "Shard" ? 1 : attribute_of(placement, "split_factor").as_integer()};
    if (cut.dim >= rank || cut.index < 0 || cut.index >= cut.count)
      fail_invalid("a DTensor's placement is out of range");
    cuts.push_back(cut);
  }
  return cuts;
}

/// The range of one dimension that this rank holds.
Range held_range(int64_t length, std::vector<MeshCut> cuts) {
  Range held{0, length};
  for (int64_t parts = 1; !cuts.empty();) {
    // A plain cut follows the cuts of earlier axes, and a strided cut follows those of later axes too.
    const auto next = std::ranges::find(cuts, parts, &MeshCut::split_factor);
    const auto cut = next != cuts.end() ? next : std::ranges::find(cuts, 1, &MeshCut::split_factor);
    if (cut == cuts.end()) refuse("it is a DTensor whose strided shards are not one range for each rank");
    const int64_t size = divide_up(held.count, cut->count);
    held = intersect(held, {checked_add(held.first, checked_multiply(cut->index, size)), size});
    parts = checked_multiply(parts, cut->count);
    cuts.erase(cut);
  }
  return held;
}

Shape origin_of(const PickleValue& spec, const Shape& whole, const Shape& local) {
  if (element_count(local) == 0) return Shape(whole.size());
  const std::vector<MeshCut> cuts = cuts_of(spec, whole.size());
  Shape origin;
  Shape extent;
  for (size_t dim = 0; dim < whole.size(); ++dim) {
    std::vector<MeshCut> own;
    std::ranges::copy_if(cuts, std::back_inserter(own), [&](const MeshCut& cut) { return cut.dim == dim; });
    const Range held = held_range(whole[dim], std::move(own));
    origin.push_back(held.first);
    extent.push_back(held.count);
  }
  if (extent != local)
    refuse("it is a DTensor of which this rank should hold {}, and holds {}", shape_text(extent), shape_text(local));
  return origin;
}

}  // namespace

std::optional<TrainedTensor> as_trained_tensor(const PickleValue& value) {
  std::optional<PickledTensor> outer = as_tensor(without_float8_wrapper(value));
  if (!outer) return std::nullopt;
  const auto [type, attributes] = subclass_of(value);
  if (!type.starts_with("torch.distributed.") || leaf_name(type) != "DTensor") return TrainedTensor{std::move(*outer)};
  std::optional<PickledTensor> local = as_tensor(without_float8_wrapper(attribute_of(*attributes, "_local_tensor")));
  if (!local || !local->meta.opaque.empty() || local->storage_id == nullptr) return TrainedTensor{std::move(*outer)};
  const Shape& whole = outer->meta.layout.shape;
  Shape origin = origin_of(attribute_of(*attributes, "_spec"), whole, local->meta.layout.shape);
  return TrainedTensor{std::move(*local), whole, std::move(origin)};
}

}  // namespace pt2kit
