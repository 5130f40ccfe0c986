#include "lib/channel/parts/part_set.h"

#include "formats/support/text.h"
#include "lib/checks/change_limit.h"

namespace pt2kit {
namespace {

constexpr const char* kSharedPlaceAdvice =
    "All ranks must write to one store, or to a folder that they all have mounted";

}  // namespace

PartSet::PartSet(const std::vector<std::string>& descriptions) {
  if (descriptions.empty()) fail_usage("no part was given");
  for (const std::string& text : descriptions) {
    const size_t index = parts_.size();
    const PartDescription& part = parts_.emplace_back(PartDescription::parse(text));
    if (part.channel != first().channel)
      refuse("parts 0 and {} were written to different channels. {}", index, kSharedPlaceAdvice);
    if (part.base_hash != first().base_hash)
      fail_conflict("parts 0 and {} were prepared against different versions; prepare all parts again", index);
    for (const auto& [key, offset] : part.shares) {
      Sliced& tensor = by_name_.try_emplace(key.name, Sliced{key.whole, {}}).first->second;
      if (tensor.whole != key.whole) refuse("{}: the ranks give it different shapes", printable(key.name));
      tensor.slices.push_back({index, offset, key.region});
    }
    spared_.insert(part.spared.begin(), part.spared.end());
    if (part.snapshot) snapshots_->push_back(*part.snapshot);
  }
  if (!has_snapshots() && (is_fresh() || !has_deltas()))
    fail_conflict("some parts have only a delta, and some only a snapshot; prepare all parts again");
}

bool PartSet::has_deltas() const {
  return std::ranges::all_of(parts_, [](const PartDescription& part) { return part.delta.has_value(); });
}

bool PartSet::has_snapshots() const { return snapshots_->size() == parts_.size(); }

uint64_t PartSet::values_changed() const {
  uint64_t total = 0;
  for (const PartDescription& part : parts_) total += part.values_changed;
  return total;
}

uint64_t PartSet::bytes() const {
  uint64_t total = 0;
  for (const StoredObject& delta : deltas()) total += delta.size;
  for (const Snapshot::Member& snapshot : *snapshots_) total += snapshot.size;
  return total;
}

// Each stage of a pipeline replaces only some weights, but together they replace any adapter that was merged.
MergedAdapters PartSet::adapters() const { return spares_tensors() ? first().adapters : MergedAdapters(); }

std::vector<StoredObject> PartSet::deltas() const {
  std::vector<StoredObject> all;
  for (const PartDescription& part : parts_) {
    if (part.delta) all.push_back(*part.delta);
  }
  return all;
}

void PartSet::check_stored(const Channel* channel) const {
  if (channel == nullptr || channel->id() != first().channel)
    refuse("the parts were written to another channel. {}", kSharedPlaceAdvice);
  std::vector<StoredObject> objects = deltas();
  for (const Snapshot::Member& snapshot : *snapshots_) objects.push_back({snapshot.object, snapshot.size, {}});
  const auto check = [&](size_t i) {
    channel->check_present(key_below(kObjectsFolder, objects[i].name), objects[i].size);
  };
  if (const std::optional<std::string> damage = damage_in([&] { channel->for_each(objects.size(), check); }))
    fail_io("{}. {}", *damage, kSharedPlaceAdvice);
}

void PartSet::check_covers(const std::string& name, const Shape& shape, Faults& faults) const {
  const auto found = by_name_.find(name);
  if (found == by_name_.end()) {
    if (element_count(shape) == 0) return;
    faults.add("{}: no rank gives it", name);
    return faults.advise("--exclude GLOB leaves a tensor as it is. --snapshot publishes a model that has other names.");
  }
  std::vector<Region> regions;
  for (const AssembledTensor::Slice& slice : found->second.slices) regions.push_back(slice.region);
  const std::optional<std::vector<Region>> rest = uncovered_regions(found->second.whole, regions);
  if (!rest || element_count(found->second.whole) != element_count(shape)) {
    faults.add("{}: several ranks give the same values of it", name);
    faults.advise("If two stages of a pipeline each hold a name of a tie, let one of them leave its name out.");
  } else if (!rest->empty()) {
    faults.add("{}: no rank gives its slice of {}", name, rest->front().text());
  }
}

void PartSet::check_cover(const Target& target, const StoredTensors& tensors) const {
  Faults faults;
  for (const auto& [id, tied] : tensors.all()) {
    const std::string name = target.label_of(id);
    if (!spared_.contains(name) || by_name_.contains(name)) check_covers(name, target.at(id).meta.layout.shape, faults);
  }
  faults.refuse_if_any(fmt::format("these parts do not make up the model of {}", target.name));
}

void PartSet::check_change(const Target& target, double limit, std::vector<std::string>& notes) const {
  std::map<std::string, PartDescription::Moved> sums;
  for (const PartDescription& part : parts_) {
    if (part.moved.empty() && part.values_changed > 0) fail_usage("a rank prepared its part without --max-change");
    for (const auto& [name, moved] : part.moved) {
      sums[name].distance.merge(moved.distance);
      sums[name].least_squares += moved.least_squares;
    }
  }
  std::vector<RelativeChange> changes;
  for (const auto& [name, sum] : sums) changes.push_back({name, relative_change(sum.distance, sum.least_squares)});
  Faults faults;
  refuse_excess(target, std::move(changes), limit, faults, notes);
}

StoredObject PartSet::write_delta(Batch& batch) const {
  const std::vector<StoredObject> all = deltas();
  if (all.size() == 1) return all[0];
  Json list = Json::array();
  for (const StoredObject& delta : all) list.push_back(StoredObject::json_of(delta));
  const std::string name = batch.object_name("parts");
  StoredObject object = batch.store(name, memory_bytes(name, dump_json({{"parts", std::move(list)}}) + "\n"));
  for (const StoredObject& delta : all) object.part_bytes += delta.size;
  return object;
}

// Only the ranks that hold a tie know of it. A name that some rank stores by itself is no tie.
Metadata PartSet::fresh_metadata() const {
  Metadata metadata{{"format", "pt"}};
  for (const PartDescription& part : parts_) metadata.insert(part.metadata.begin(), part.metadata.end());
  std::erase_if(metadata, [&](const auto& item) { return by_name_.contains(item.first); });
  return metadata;
}

std::vector<SafetensorsItem> PartSet::fresh_tensors() const {
  const Metadata metadata = fresh_metadata();
  std::vector<SafetensorsItem> tensors;
  std::map<std::string, const SafetensorsItem*> seen;
  Faults faults;
  for (const PartDescription& part : parts_) {
    for (const SafetensorsItem& tensor : part.tensors) {
      const auto [known, is_new] = seen.emplace(tensor.name, &tensor);
      if (known->second->dtype != tensor.dtype || known->second->shape != tensor.shape)
        faults.add("{}: the ranks give it different dtypes or shapes", tensor.name);
      if (!is_new || metadata.contains(tensor.name)) continue;
      check_covers(tensor.name, tensor.shape, faults);
      tensors.push_back(tensor);
    }
  }
  faults.refuse_if_any("these parts do not make up a model");
  return tensors;
}

SnapshotFile PartSet::fresh_file(std::string name, Job& job) const {
  std::vector<SafetensorsItem> tensors = fresh_tensors();
  std::ranges::stable_sort(tensors, std::greater<>(),
                           [](const SafetensorsItem& tensor) { return size_of(tensor.dtype); });
  const Bytes header = memory_bytes(name, safetensors_header(tensors, fresh_metadata()));
  return assembled_file(std::move(name), header, tensors, job);
}

SnapshotFile PartSet::assembled_file(std::string name, const Bytes& header, const std::vector<SafetensorsItem>& tensors,
                                     Job& job) const {
  Snapshot::Assembly assembly{{}, snapshots_};
  for (const SafetensorsItem& tensor : tensors) {
    if (element_count(tensor.shape) == 0) continue;
    const Sliced& sliced = by_name_.at(tensor.name);
    assembly.tensors.push_back(AssembledTensor::in_bytes(size_of(tensor.dtype), sliced.whole, sliced.slices));
  }
  SnapshotFile file = copied_file(std::move(name), header, job);
  file.assembly = std::make_shared<const Snapshot::Assembly>(std::move(assembly));
  return file;
}

}  // namespace pt2kit
