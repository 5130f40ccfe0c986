#pragma once

#include "formats/channel/channel.h"
#include "formats/io/file_tree.h"

namespace pt2kit {

/// The files of one version. Each has a hash for every block, so that any part can be checked without the rest.
struct Snapshot {
  struct Member {
    std::string name;  // Below the checkpoint's folder, and "" for an archive.
    uint64_t size = 0;
    std::string blocks;  // The SHA-256 of each, joined.

    /// Whether an object holds a hash for each page too, so that a few values can be read without their blocks.
    bool has_pages = false;

    /// Hashes on all threads. The hashes of the pages go to `pages`, if that is given.
    static Member of(std::string name, const ByteSource& content, const Job& job, const OutputFile* pages = nullptr);
    bool has_content_of(const Member& other) const {
      return name == other.name && size == other.size && blocks == other.blocks;
    }
  };

  std::string manifest;  // The name of that object.
  std::vector<Member> files = {};

  static Snapshot read(const Channel& channel, const StoredObject& manifest);
  std::string manifest_text() const;
  std::string object_of(size_t file) const;
  std::string pages_object_of(size_t file) const { return object_of(file) + ".pages"; }
  uint64_t bytes() const;
  /// Reads every file, and fails if one is damaged.
  void check(const Channel& channel, Job& job) const;
  /// Whatever is read from it has been checked.
  Bytes open(const Channel& channel, size_t file, std::string name) const;
};

/// A smaller file is read whole as quickly as by pages.
constexpr uint64_t kSmallestPagedFile = uint64_t{16} << 20;

/// Whether a checkpoint's file may have this name in a snapshot.
bool is_snapshot_name(const std::string& name);

/// A snapshot's files, which messages call `root` or by their paths below it.
std::shared_ptr<FileTree> tree_of(std::shared_ptr<const Channel> channel, Snapshot snapshot, std::string root);

}  // namespace pt2kit
