#include <algorithm>

#include <map>
#include "formats/checkpoint/checkpoint.h"
#include "formats/checkpoint/xor_delta.h"
#include "formats/io/json.h"
#include "formats/support/text.h"

namespace pt2kit {
namespace {

bool pieces_overlap(const Piece& a, const Piece& b) {
  for (size_t axis = 0; axis < a.origin.size(); ++axis) {
    if (intersect({a.origin[axis], a.layout.shape[axis]}, {b.origin[axis], b.layout.shape[axis]}).count == 0)
      return false;
  }
  return true;
}

std::unordered_map<std::string, Shape> read_shapes(const TensorSet& shard, const std::string& key, const char* field) {
  std::unordered_map<std::string, Shape> shapes;
  const auto text = shard.metadata.find(key);
  if (text == shard.metadata.end()) return shapes;
  const Json document = parse_json(text->second, shard.name + ": " + key);
  reading_json(shard.name + ": " + key, [&] {
    for (const auto& [name, record] : to_object(document))
      shapes[name] = to_integers(field != nullptr ? record.at(field) : record);
  });
  return shapes;
}

/// Gathers tensors from shards, and the pieces of those that are split among them.
class ShardJoiner {
 public:
  void begin(const TensorSet& shard) {
    origins_ = read_shapes(shard, kShardingKey, "saved_offsets");
    whole_shapes_ = read_shapes(shard, kWholeShapesKey, nullptr);
    has_replicas_ = shard.metadata.contains(kReplicasKey);
    check_same_run(shard);
    std::ranges::copy(shard.safetensors_files, std::back_inserter(set_.safetensors_files));
    set_.metadata.insert(shard.metadata.begin(), shard.metadata.end());
    set_.warnings.insert(set_.warnings.end(), shard.warnings.begin(), shard.warnings.end());
    std::ranges::copy(shard.non_tensors, std::back_inserter(set_.non_tensors));
  }

  void add_stray(NamedTensor item) { set_.stray_copies.push_back(std::move(item)); }

  bool is_piece(const std::string& name) const { return origins_.contains(name); }

  void add(NamedTensor item, const std::string& file) {
    const auto [found, is_new] = index_.emplace(item.name, set_.tensors.size());
    const bool split = is_piece(item.name) && item.unreadable.empty();
    if (!is_new && !item.unreadable.empty() && has_replicas_) return;
    if (!is_new && !(split && split_.contains(found->second))) {
      fail_invalid("{} is in both {} and {}, and no index says which counts; pass one file", printable(item.name),
                   files_[found->second], file);
    }
    if (split) in_context(file + ": " + printable(item.name), [&] { set_origin(item); });
    if (is_new) {
      in_context(file, [&] { check_tensor_count(index_.size()); });
      if (split) split_.insert(found->second);
      set_.tensors.push_back(std::move(item));
      files_.push_back(file);
      return;
    }
    Tensor& whole = set_.tensors[found->second].tensor;
    if (whole.dtype != item.tensor.dtype || whole.shape.size() != item.tensor.shape.size()) {
      fail_invalid("the pieces of {} in {} and {} differ in dtype or rank", printable(item.name), files_[found->second],
                   file);
    }
    if (has_replicas_ && is_replica(item, whole, file)) return;
    for (size_t axis = 0; axis < whole.shape.size(); ++axis)
      whole.shape[axis] = std::max(whole.shape[axis], item.tensor.shape[axis]);
    whole.pieces.push_back(item.tensor.pieces.front());
  }

  TensorSet finish() {
    for (const size_t index : split_) {
      in_context(files_[index] + ": " + printable(set_.tensors[index].name),
                 [&] { check_cover(set_.tensors[index].tensor); });
    }
    set_.metadata.erase(kShardingKey);
    set_.metadata.erase(kReplicasKey);
    std::erase_if(set_.stray_copies, [&](const NamedTensor& copy) { return !is_equal_copy(copy); });
    return std::move(set_);
  }

 private:
  /// Whether an earlier rank has the same piece. Each rank keeps a batch norm's statistics for itself, and those of the
  /// first are taken, as DistributedDataParallel takes them.
  static bool is_replica(const NamedTensor& item, const Tensor& whole, const std::string& file) {
    const Piece& piece = item.tensor.pieces.front();
    const auto earlier = std::ranges::find_if(whole.pieces, [&](const Piece& other) {
      return other.origin == piece.origin && other.layout.shape == piece.layout.shape;
    });
    if (earlier == whole.pieces.end()) return false;
    const auto values_of = [&](const Piece& one) { return Tensor::view(whole.dtype, one.bytes, one.layout); };
    if (!matches_any({"running_*", "num_batches_tracked"}, std::string(leaf_name(item.name))) &&
        !values_of(piece).has_values_of(values_of(*earlier)))
      refuse("{}: {} and {} should hold the same values for it, and do not; are they from one step?",
             printable(item.name), earlier->bytes->name(), file);
    return true;
  }

  /// transformers reads every tensor of every shard and the last copy wins, whichever one the index names.
  bool is_equal_copy(const NamedTensor& copy) {
    const auto listed = index_.find(copy.name);
    if (listed == index_.end() || copy.tensor.pieces.empty()) return false;
    const Tensor& named = set_.tensors[listed->second].tensor;
    if (!named.pieces.empty() && named.has_values_of(copy.tensor)) return true;
    set_.doubts.push_back({Check::shard_copies,
                           fmt::format("{}: {} and {} give it different values, and loaders differ on which counts",
                                       copy.name, files_[listed->second], copy.tensor.pieces[0].bytes->name()),
                           "Save the checkpoint again, into an empty folder."});
    return false;
  }

  void check_same_run(const TensorSet& shard) {
    const auto agrees = [&](const std::string& key, const std::string& value) {
      return first_values_.try_emplace(key, value, shard.name).first->second.first == value;
    };
    for (const std::string& key : {kVersionKey, kBaseVersionKey}) {
      const auto version = shard.metadata.find(key);
      if (version == shard.metadata.end() || agrees(key, version->second)) continue;
      fail_wrong_base(
          "{} and {} name different versions, so they are not one checkpoint; give deltas one by one, in order",
          first_values_.at(key).second, shard.name);
    }
    if (shard.metadata.contains(kShardingKey) &&
        !agrees(kSourceKey, shard.metadata.contains(kSourceKey) ? shard.metadata.at(kSourceKey) : ""))
      fail_damaged(
          "{} and {} were extracted from different weights or for different numbers of ranks; empty the folder and run "
          "every rank again",
          first_values_.at(kSourceKey).second, shard.name);
  }

  /// Gives a piece its origin, and makes its tensor large enough to hold it.
  void set_origin(NamedTensor& item) const {
    Tensor& tensor = item.tensor;
    const Shape& origin = tensor.pieces.at(0).origin = origins_.at(item.name);
    const auto declared = whole_shapes_.find(item.name);
    const Shape whole = declared == whole_shapes_.end() ? Shape(origin.size()) : declared->second;
    if (origin.size() != tensor.shape.size() || whole.size() != origin.size() ||
        std::ranges::any_of(origin, [](int64_t at) { return at < 0; })) {
      fail_invalid("saved_offsets {} do not suit shape {}", shape_text(origin), shape_text(tensor.shape));
    }
    for (size_t axis = 0; axis < origin.size(); ++axis) {
      tensor.shape[axis] = std::max(whole[axis], checked_add(tensor.shape[axis], origin[axis]));
    }
  }

  TensorSet set_;
  bool has_replicas_ = false;
  // The first value of each metadata key, and the file that had it.
  std::map<std::string, std::pair<std::string, std::string>> first_values_;
  std::vector<std::string> files_;
  std::unordered_map<std::string, size_t> index_;
  std::set<size_t> split_;
  std::unordered_map<std::string, Shape> origins_;
  std::unordered_map<std::string, Shape> whole_shapes_;
};

}  // namespace

// Sorting along the axis that is cut most often keeps the usual cases linear.
void check_cover(Tensor& tensor) {
  std::erase_if(tensor.pieces, [](const Piece& piece) { return piece.layout.count() == 0; });
  size_t axis = 0;
  size_t most_cuts = 0;
  for (size_t candidate = 0; candidate < tensor.shape.size(); ++candidate) {
    std::set<int64_t> cuts;
    for (const Piece& piece : tensor.pieces) cuts.insert(piece.origin[candidate]);
    if (cuts.size() > most_cuts) std::tie(axis, most_cuts) = std::pair(candidate, cuts.size());
  }
  auto& pieces = tensor.pieces;
  const auto start = [&](const Piece& piece) { return piece.origin.empty() ? 0 : piece.origin[axis]; };
  std::ranges::stable_sort(pieces, {}, start);
  int64_t covered = 0;
  for (size_t i = 0; i < pieces.size(); ++i) {
    const int64_t end = pieces[i].origin.empty() ? 1 : start(pieces[i]) + pieces[i].layout.shape[axis];
    for (size_t j = i + 1; j < pieces.size() && start(pieces[j]) < end; ++j) {
      if (pieces_overlap(pieces[i], pieces[j]))
        fail_damaged("its pieces in {} and {} overlap", pieces[i].bytes->name(), pieces[j].bytes->name());
    }
    covered += pieces[i].layout.count();
  }
  if (covered != tensor.count()) {
    fail_damaged("its pieces leave a gap: they hold {} of the {} elements of {}; a shard is missing", covered,
                 tensor.count(), shape_text(tensor.shape));
  }
}

TensorSet read_shard_index(const ByteSource& index, const CheckpointOptions& options) {
  const Json document = read_json(index);
  std::map<std::string, std::set<std::string>> names_by_shard;
  reading_json(index.name(), [&] {
    if (!member_or_null(document, "weight_map").is_object())
      fail_invalid("it is JSON, but no index of shards: it has no weight_map");
    for (const auto& [name, shard] : to_object(document.at("weight_map"))) {
      if (!stays_inside(to_text(shard)))
        fail_invalid("the shard {} lies outside the index's folder", printable(to_text(shard)));
      names_by_shard[to_text(shard)].insert(name);
    }
  });
  Faults faults(ErrorKind::damaged);
  ShardJoiner joiner;
  for (auto& [file, names] : names_by_shard) {
    const Path path = parent_folder(index.name()) / file;
    if (!options.reading.files.is_present(path)) {
      faults.add("the shard {} is missing", file);
      continue;
    }
    TensorSet shard = open_checkpoint_file(options.reading.files.open(path), options);
    joiner.begin(shard);
    for (NamedTensor& item : shard.tensors) {
      const bool is_listed = names.erase(item.name) != 0 || joiner.is_piece(item.name);
      if (is_listed) {
        joiner.add(std::move(item), shard.name);
      } else {
        joiner.add_stray(std::move(item));
      }
    }
    for (const std::string& name : names) faults.add("{} is not in {}, where the index puts it", name, file);
  }
  faults.refuse_if_any(fmt::format("{} describes an incomplete checkpoint", index.name()));
  TensorSet set = joiner.finish();
  reading_json(index.name(), [&] { detect_xor_delta(member_or_null(document, "metadata"), set); });
  return set;
}

TensorSet join_shards(const std::vector<Path>& files, const CheckpointOptions& options) {
  ShardJoiner joiner;
  for (const Path& file : files) {
    TensorSet shard = open_checkpoint_file(options.reading.files.open(file), options);
    joiner.begin(shard);
    for (NamedTensor& item : shard.tensors) joiner.add(std::move(item), shard.name);
  }
  return joiner.finish();
}

}  // namespace pt2kit
