#include <algorithm>

#include "formats/checkpoint/checkpoint.h"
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

/// Refuses gaps and overlaps. Sorting along the axis that is cut most often keeps the usual cases linear.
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
    set_.metadata.insert(shard.metadata.begin(), shard.metadata.end());
  }

  bool is_piece(const std::string& name) const { return origins_.contains(name); }

  void add(NamedTensor item, const std::string& file) {
    const auto [found, is_new] = index_.emplace(item.name, set_.tensors.size());
    const bool split = is_piece(item.name) && item.unreadable.empty();
    if (!is_new && !(split && split_.contains(found->second))) {
      fail_invalid("{} is in both {} and {}, and no index says which counts; pass one file", printable(item.name),
                   files_[found->second], file);
    }
    if (split) in_context(file + ": " + printable(item.name), [&] { place(item); });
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
    return std::move(set_);
  }

 private:
  /// Moves a piece to its place, in a tensor that reaches at least as far.
  void place(NamedTensor& item) const {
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
  std::vector<std::string> files_;
  std::unordered_map<std::string, size_t> index_;
  std::set<size_t> split_;
  std::unordered_map<std::string, Shape> origins_;
  std::unordered_map<std::string, Shape> whole_shapes_;
};

/// Names such as "model-00002-of-00005.safetensors" say how many shards there should be.
void check_none_missing(const std::vector<Path>& files) {
  for (const Path& file : files) {
    const std::string stem = file.stem().string();
    const size_t of = stem.rfind("-of-");
    const auto total = of == std::string::npos ? std::nullopt : parse_integer(stem.substr(of + 4));
    if (total && *total > std::ssize(files) && !stem.starts_with("shard-")) {
      fail_damaged("{} is one of {} shards, but its folder holds {}; a shard is missing", file.string(), *total,
                   files.size());
    }
  }
}

}  // namespace

std::vector<Path> checkpoint_files(const Path& folder) {
  std::vector<Path> all;
  std::error_code error;
  for (std::filesystem::directory_iterator item(folder, error), end; !error && item != end; item.increment(error)) {
    const std::string name = item->path().filename().string();
    // Trainers keep these beside the weights.
    if (!matches_any({".*", "training_args.bin", "optimizer*", "scheduler*", "scaler*", "rng_state*"}, name))
      all.push_back(item->path());
  }
  if (error) fail_errno("list", folder.string(), error.value());
  std::ranges::sort(all);
  // In order of preference: a repository often has the same weights in several formats.
  for (const std::string glob : {"model.safetensors.index.json", "model.safetensors", "*.safetensors.index.json",
                                 "*.safetensors", "*.index.json", "*.bin", "*.pt", "*.pth", "*.ckpt"}) {
    std::vector<Path> files;
    std::ranges::copy_if(all, std::back_inserter(files),
                         [&](const Path& path) { return matches_any({glob}, path.filename().string()); });
    if (files.empty()) continue;
    if (files.size() > 1 && glob.ends_with(".json"))
      fail_usage("{} holds several indexes; pass one, such as {}", folder.string(), files[0].string());
    if (!glob.ends_with(".json")) check_none_missing(files);
    return files;
  }
  return {};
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
    if (!is_present(path)) {
      faults.add("the shard {} is missing", file);
      continue;
    }
    TensorSet shard = open_checkpoint_file(options.reading.files.open(path), options);
    joiner.begin(shard);
    for (NamedTensor& item : shard.tensors) {
      if (names.erase(item.name) != 0 || joiner.is_piece(item.name)) joiner.add(std::move(item), shard.name);
    }
    for (const std::string& name : names) faults.add("{} is not in {}, where the index puts it", name, file);
  }
  faults.refuse_if_any(fmt::format("{} describes an incomplete checkpoint", index.name()));
  return joiner.finish();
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
