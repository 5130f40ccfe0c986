#include "lib/resident/lay_out_slices.h"

#include <algorithm>

#include "formats/support/disjoint_sets.h"
#include "formats/support/text.h"
#include "formats/tensor/partial.h"
#include "gpu/memory_bytes.h"
#include "lib/match/ties.h"
#include "lib/plan/planned_values.h"
#include "lib/resident/lay_out.h"
#include "lib/resident/memory_overlap.h"

namespace pt2kit {
namespace {

Layout layout_of(const Slice& slice) {
  Layout layout = slice.strides.empty() ? Layout::row_major(slice.shape) : Layout{slice.shape, slice.strides};
  layout.extent();  // This fails on strides that are negative or do not fit the shape.
  return layout;
}

Shape origin_of(const Slice& slice) { return slice.origin.empty() ? Shape(slice.shape.size()) : slice.origin; }

/// A key that is equal for two slices that put the same box into the same memory, as the names of a tie do.
std::string memory_key_of(const Slice& slice) {
  Layout layout = layout_of(slice);
  for (size_t axis = 0; axis < layout.shape.size(); ++axis) {
    if (layout.shape[axis] == 1) layout.strides[axis] = 0;
  }
  return fmt::format("{} {} {} {} {} {}", with_current_gpu(slice.device), slice.data, slice.dtype,
                     shape_text(layout.shape), shape_text(layout.strides), shape_text(origin_of(slice)));
}

void check_fits(const Slice& slice, const Weight& weight) {
  if (weight.views.empty()) refuse("it is {}, so its values cannot be read", weight.meta.opaque);
  const StorageView& view = weight.views[0];
  const Shape& whole = view.layout.shape;
  if (slice.dtype != name_of(view.dtype))
    refuse("it is {}, and the memory for it is {}; publish or extract the source with --dtype to change that",
           name_of(view.dtype), slice.dtype);
  if (layout_of(slice).count() > 0 && slice.data == nullptr) refuse("the slice has no memory");
  if (reinterpret_cast<uintptr_t>(slice.data) % size_of(component_of(view.dtype)) != 0)
    refuse("the memory for it is not aligned to its dtype");
  if (slice.origin.empty() && slice.shape != whole)
    refuse("it has the shape {}, and the memory for it has {}; give a part of it as a slice with an origin",
           shape_text(whole), shape_text(slice.shape));
  const Shape origin = origin_of(slice);
  if (origin.size() != whole.size() || slice.shape.size() != whole.size())
    refuse("it has the shape {}, so a slice of it and its origin need {} axes", shape_text(whole), whole.size());
  if (!Region{origin, slice.shape}.lies_inside(whole))
    refuse("a slice of the shape {} at {} does not lie inside its shape {}", shape_text(slice.shape),
           shape_text(origin), shape_text(whole));
}

/// The embedding that a checkpoint's config ties to an output layer which it does not store.
std::optional<WeightId> embedding_of_absent_head(const Plan& plan) {
  const NameRules no_rules;
  const NameMatcher names(plan.logical().quantized(), plan.models, no_rules);
  const std::optional<TiedHead> tie = find_ties(plan.logical(), plan.models, names, no_rules).configured;
  return tie && !tie->head ? std::optional(tie->embedding) : std::nullopt;
}

/// A checkpoint stores a tie under one name. This adds a weight for each other name that the slices use, if the name is
/// given the memory of a stored name, or is the head that the config ties.
void add_tied_names(Plan& plan, const std::vector<Slice>& slices) {
  if (!plan.source().is_checkpoint) return;
  std::vector<Weight>& weights = plan.reshape().models[plan.models[0]].weights;
  std::unordered_map<std::string, size_t> by_name;
  for (size_t i = 0; i < weights.size(); ++i) by_name.emplace(weights[i].name, i);
  std::unordered_map<std::string, size_t> by_memory;
  for (const Slice& slice : slices) {
    if (by_name.contains(slice.name))
      by_memory.emplace(in_context(printable(slice.name), [&] { return memory_key_of(slice); }),
                        by_name.at(slice.name));
  }
  for (const Slice& slice : slices) {
    if (by_name.contains(slice.name)) continue;
    std::optional<WeightId> stored;
    if (const auto same = by_memory.find(memory_key_of(slice)); same != by_memory.end()) {
      stored = WeightId{plan.models[0], same->second};
    } else if (is_named_as_head(slice.name) && leaf_name(slice.name) == "weight") {
      stored = embedding_of_absent_head(plan);
    }
    if (!stored) continue;
    by_name.emplace(slice.name, weights.size());
    weights.emplace_back(Weight(weights[stored->weight])).name = slice.name;
    plan.provenance.tied_to_channel.insert(slice.name);
  }
}

class SliceLayout {
 public:
  SliceLayout(Plan& plan, LiveWeights& live)
      : plan_(plan),
        target_(plan.reshape()),
        live_(live),
        ids_(target_.tensor_ids(plan.models)),
        tensors_(ids_.size()) {
    const TensorSet named = target_.tensors(live.options.model);
    for (size_t i = 0; i < ids_.size(); ++i) {
      index_by_name_.emplace(named.tensors[i].name, i);
      std::vector<StorageView>& views = target_.at(ids_[i]).views;
      views.resize(std::min<size_t>(views.size(), 1));
    }
    given_.resize(ids_.size());
  }

  void match_names(const std::vector<Slice>& slices) {
    for (const Slice& slice : slices) {
      try {
        if (!index_by_name_.contains(slice.name))
          refuse("the source has no tensor of this name; a slice takes a name as 'pt2 inspect --tensors' lists it");
        const size_t index = index_by_name_.at(slice.name);
        check_fits(slice, target_.at(ids_[index]));
        given_[index].push_back(&slice);
      } catch (const Error& error) {
        faults_.add_error(slice.name, error);
      }
    }
    refuse_if_any();
  }

  /// Names are one tensor if the source ties them, or if they are given the same memory.
  void join_ties() {
    std::map<std::string, size_t> by_values;
    std::map<std::string, size_t> by_memory;
    for (size_t i = 0; i < ids_.size(); ++i) {
      const Weight& weight = target_.at(ids_[i]);
      if (!weight.views.empty() && weight.byte_count() > 0)
        tensors_.join(i, by_values.emplace(target_.values_of(weight.views[0]).alias_key(), i).first->second);
    }
    PlannedValues planned(plan_);
    for (size_t i = 0; i < ids_.size(); ++i) {
      for (const Slice* slice : given_[i]) {
        const size_t other =
            element_count(slice->shape) == 0 ? i : by_memory.emplace(memory_key_of(*slice), i).first->second;
        if (tensors_.find(other) == tensors_.find(i)) continue;
        if (!planned.of(ids_[i]).has_values_of(planned.of(ids_[other])))
          faults_.add("{}: it is given the same memory as {}, and the source has other values for that", slice->name,
                      given_[other][0]->name);
        tensors_.join(i, other);
      }
    }
    refuse_if_any();
  }

  void add_tensors(const SpaceOpener& open, unsigned threads) {
    std::map<size_t, std::vector<size_t>> names_by_tensor;
    for (size_t i = 0; i < ids_.size(); ++i) {
      if (!given_[i].empty()) names_by_tensor[tensors_.find(i)].push_back(i);
    }
    for (size_t i = 0; i < ids_.size(); ++i) {
      const auto names = names_by_tensor.find(tensors_.find(i));
      if (given_[i].empty() && names != names_by_tensor.end()) names->second.push_back(i);
    }
    for (const auto& [root, names] : names_by_tensor) add_tensor_of(names, open, threads);
  }

  void check_memory_is_apart() {
    for (const auto& [device, views] : views_by_device_) {
      const auto overlap = find_overlap(views);
      if (!overlap) continue;
      const std::vector<std::string>& names = names_by_device_.at(device);
      faults_.add("{}: the memory for it overlaps {}", names[overlap->second],
                  overlap->first == overlap->second ? "itself" : "the memory for " + names[overlap->first]);
    }
    refuse_if_any();
  }

  /// A delta for one of two weights that share only some elements changes both, which separate slices would miss.
  void check_weights_are_apart() {
    std::multimap<size_t, size_t> by_storage;
    for (size_t i = 0; i < ids_.size(); ++i) {
      if (!target_.at(ids_[i]).views.empty() && target_.at(ids_[i]).byte_count() > 0)
        by_storage.emplace(view_of(i).storage, i);
    }
    for (size_t i = 0; i < ids_.size(); ++i) {
      if (given_[i].empty() || target_.at(ids_[i]).byte_count() == 0) continue;
      for (auto [other, end] = by_storage.equal_range(view_of(i).storage); other != end; ++other) {
        if (tensors_.find(other->second) != tensors_.find(i) && share_bytes(view_of(i), view_of(other->second)))
          faults_.add("{}: the source stores it in bytes that {} has too; 'pt2 extract' stores them apart",
                      given_[i][0]->name, target_.label_of(ids_[other->second]));
      }
    }
    refuse_if_any();
  }

 private:
  const StorageView& view_of(size_t index) const { return target_.at(ids_[index]).views[0]; }
  void refuse_if_any() const { faults_.refuse_if_any(fmt::format("cannot attach these slices to {}", target_.name)); }

  static bool share_bytes(const StorageView& a, const StorageView& b) {
    const auto begin = [](const StorageView& view) { return bytes_of(view.layout.offset, view.dtype); };
    const auto end = [](const StorageView& view) { return bytes_of(view.layout.extent(), view.dtype); };
    if (begin(a) >= end(b) || begin(b) >= end(a)) return false;
    const auto in_memory = [&](const StorageView& view) {
      // NOLINTNEXTLINE(performance-no-int-to-ptr): the offset stands for an address, which is never read.
      auto* const base = reinterpret_cast<std::byte*>(begin(view));
      return DeviceView{base, view.dtype, {view.layout.shape, view.layout.strides}};
    };
    return find_overlap(std::array{in_memory(a), in_memory(b)}).has_value();
  }

  void add_tensor_of(const std::vector<size_t>& names, const SpaceOpener& open, unsigned threads) {
    SlicedTensor& tensor = add_sliced_tensor(live_, target_);
    std::set<std::string> seen;
    for (const size_t index : names) {
      tensor.ids.push_back(ids_[index]);
      for (const Slice* slice : given_[index]) {
        const Device device = parse_target_device(with_current_gpu(slice->device));
        std::shared_ptr<MemorySpace>& space = live_.spaces[device.text()];
        if (!space) space = open(device, threads);
        const DeviceView view{static_cast<std::byte*>(slice->data), view_of(index).dtype, layout_of(*slice)};
        add_tensor(live_, ids_[index],
                   {.name = slice->name,
                    .dtype = slice->dtype,
                    .device = device.text(),
                    .shape = slice->shape,
                    .strides = view.layout.strides,
                    .data = borrowed(slice->data),
                    .origin = slice->origin});
        if (view.layout.count() == 0 || !seen.insert(memory_key_of(*slice)).second) continue;
        tensor.slices.push_back({Box(view_of(index).layout.shape, origin_of(*slice), slice->shape), view, device.text(),
                                 space, borrowed(view.base)});
        live_.bytes_by_device[device.text()] += bytes_of(view.layout.count(), view.dtype);
        views_by_device_[device.text()].push_back(view);
        names_by_device_[device.text()].push_back(slice->name);
      }
    }
  }

  Plan& plan_;
  Target& target_;
  LiveWeights& live_;
  std::vector<WeightId> ids_;
  // The next three members use the indices of `ids_`.
  std::unordered_map<std::string, size_t> index_by_name_;
  std::vector<std::vector<const Slice*>> given_;
  DisjointSets tensors_;
  std::map<std::string, std::vector<DeviceView>> views_by_device_;
  std::map<std::string, std::vector<std::string>> names_by_device_;
  Faults faults_;
};

}  // namespace

void lay_out_slices(Plan& plan, const std::vector<Slice>& slices, LiveWeights& live, const SpaceOpener& open,
                    unsigned threads) {
  if (slices.empty()) fail_usage("no slice was given");
  add_tied_names(plan, slices);
  SliceLayout layout(plan, live);
  layout.match_names(slices);
  layout.join_ties();
  layout.check_weights_are_apart();
  layout.add_tensors(open, threads);
  layout.check_memory_is_apart();
}

}  // namespace pt2kit
