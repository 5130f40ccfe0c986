#include "formats/channel/snapshot.h"

#include <algorithm>
#include <set>
#include "formats/io/buffer.h"
#include "formats/io/sha256.h"
#include "formats/support/fail.h"
#include "formats/support/limits.h"
#include "formats/support/text.h"

namespace pt2kit {
namespace {

constexpr uint64_t kHashedBlockBytes = 1 << 20;
constexpr uint64_t kDigestLetters = 64;

/// It is read only in whole blocks.
class CheckedBytes final : public ByteSource {
 public:
  CheckedBytes(std::string name, Bytes object, std::string blocks)
      : ByteSource(std::move(name), object->size()), object_(std::move(object)), blocks_(std::move(blocks)) {}

 private:
  void read_within(uint64_t offset, ByteSpan out) const override {
    object_->read(offset, out);
    for (uint64_t done = 0; done < out.size(); done += kHashedBlockBytes) {
      const std::string found = sha256_of(out.subspan(done, std::min(kHashedBlockBytes, out.size() - done)));
      if (blocks_.compare((offset + done) / kHashedBlockBytes * kDigestLetters, kDigestLetters, found) != 0)
        fail_damaged("{} is damaged: its bytes from {} on do not match their SHA-256", object_->name(), offset + done);
    }
  }

  Bytes object_;
  std::string blocks_;
};

class SnapshotTree final : public FileTree {
 public:
  SnapshotTree(std::shared_ptr<const Channel> channel, Snapshot snapshot, std::string root)
      : channel_(std::move(channel)),
        snapshot_(std::move(snapshot)),
        root_(std::move(root)),
        opened_(snapshot_.files.size()) {
    for (const Snapshot::Member& file : snapshot_.files) index_.emplace(file.name, index_.size());
  }

  Kind kind_of(const std::string& name) override {
    if (index_.contains(name)) return Kind::file;
    const auto below = index_.lower_bound(name + "/");
    return name.empty() || (below != index_.end() && below->first.starts_with(name + "/")) ? Kind::folder
                                                                                           : Kind::absent;
  }

  Bytes open(const std::string& name) override {
    if (!index_.contains(name)) fail_damaged("{} has no file {}", root_, printable(name));
    Bytes& bytes = opened_[index_.at(name)];
    return bytes ? bytes : bytes = snapshot_.open(*channel_, index_.at(name), key_below(root_, name));
  }

  std::vector<std::string> list(const std::string& folder) override {
    const std::string prefix = folder.empty() ? "" : folder + "/";
    std::set<std::string> names;
    for (auto file = index_.lower_bound(prefix); file != index_.end() && file->first.starts_with(prefix); ++file)
      names.insert(file->first.substr(prefix.size(), file->first.find('/', prefix.size()) - prefix.size()));
    return {names.begin(), names.end()};
  }

 private:
  std::shared_ptr<const Channel> channel_;
  Snapshot snapshot_;
  std::string root_;
  std::map<std::string, size_t> index_;
  std::vector<Bytes> opened_;
};

}  // namespace

bool is_snapshot_name(const std::string& name) {
  const std::vector<std::string_view> parts = split(name, '/');
  return stays_inside(name) && name.size() <= limits::kNameBytes &&
         std::ranges::none_of(parts, [](std::string_view part) {
           return part.empty() || part == "." || part == ".git" ||
                  matches_any({"*.pt2-version", "*.pt2-journal", "*.pt2-pulling", ".pt2kit-*", kChannelMarkerKey},
                              std::string(part));
         });
}

Snapshot::Member Snapshot::Member::of(std::string name, const ByteSource& content, const Job& job) {
  Member member{std::move(name), content.size(),
                std::string(divide_up(content.size(), kHashedBlockBytes) * kDigestLetters, ' ')};
  job.for_each(member.blocks.size() / kDigestLetters, [&](size_t index) {
    const Buffer block(std::min(kHashedBlockBytes, content.size() - index * kHashedBlockBytes));
    content.read(index * kHashedBlockBytes, block.span());
    sha256_of(block.span()).copy(member.blocks.data() + index * kDigestLetters, kDigestLetters);
  });
  return member;
}

Snapshot Snapshot::read(const Channel& channel, const StoredObject& manifest) {
  const Bytes object = channel.open_object(manifest.name, manifest.size);
  const std::string text = object->read_all(limits::kPickleBytes);
  if (sha256_of(as_bytes(text)) != manifest.sha256)
    fail_damaged("{} is damaged: its bytes do not match their SHA-256", object->name());
  const Json document = parse_json(text, object->name());
  return reading_json(object->name(), [&] {
    Snapshot snapshot{manifest.name};
    std::set<std::string> names;
    const Json::array_t& files = to_array(document.at("files"));
    for (const Json& json : files) {
      const Member& file = snapshot.files.emplace_back(
          Member{to_text(json.at("name")), count_at(json, "size"), to_text(json.at("blocks"))});
      const bool is_archive = file.name.empty() && files.size() == 1;
      if ((!is_archive && !is_snapshot_name(file.name)) || !names.insert(file.name).second)
        fail_damaged("'{}' is not a name that a file of a snapshot may have", printable(file.name));
      if (file.blocks.size() != divide_up(file.size, kHashedBlockBytes) * kDigestLetters)
        fail_damaged("the hashes of '{}' do not cover its size", printable(file.name));
    }
    return snapshot;
  });
}

std::string Snapshot::manifest_text() const {
  Json list = Json::array();
  for (const Member& file : files) list.push_back({{"name", file.name}, {"size", file.size}, {"blocks", file.blocks}});
  return dump_json({{"files", std::move(list)}}) + "\n";
}

std::string Snapshot::object_of(size_t file) const { return fmt::format("{}.{}", manifest, file); }

uint64_t Snapshot::bytes() const {
  uint64_t total = 0;
  for (const Member& file : files) total += file.size;
  return total;
}

void Snapshot::check(const Channel& channel, Job& job) const {
  constexpr uint64_t kPieceBytes = 4 * kHashedBlockBytes;
  job.expect(bytes());
  for (size_t i = 0; i < files.size(); ++i) {
    const CheckedBytes file({}, channel.open_object(object_of(i), files[i].size), files[i].blocks);
    channel.transfers().for_each(divide_up(file.size(), kPieceBytes), [&](size_t piece) {
      const Buffer content(std::min(kPieceBytes, file.size() - piece * kPieceBytes));
      file.read(piece * kPieceBytes, content.span());
      job.advance(content.size());
    });
  }
}

Bytes Snapshot::open(const Channel& channel, size_t file, std::string name) const {
  return channel.transfers().cached(
      std::make_shared<CheckedBytes>(std::move(name), channel.open_object(object_of(file), files[file].size),
                                     files[file].blocks),
      kHashedBlockBytes);
}

std::shared_ptr<FileTree> tree_of(std::shared_ptr<const Channel> channel, Snapshot snapshot, std::string root) {
  return std::make_shared<SnapshotTree>(std::move(channel), std::move(snapshot), std::move(root));
}

}  // namespace pt2kit
