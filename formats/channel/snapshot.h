#pragma once

#include <set>
#include "formats/channel/assembled_file.h"
#include "formats/channel/channel.h"
#include "formats/io/file_tree.h"

namespace pt2kit {

/// The files of one version. Each file has a hash for every block, so that any part can be checked without the rest.
struct Snapshot {
  struct Assembly;

  struct Member {
    std::string name;    // The file's name below the checkpoint's folder, or "" for an archive.
    uint64_t size = 0;   // The size of the object.
    std::string blocks;  // The SHA-256 of each block, joined.

    /// Whether an object holds a hash for each page too, so that a few values can be read without their blocks.
    bool has_pages = false;
    std::string object = {};  // The name of the object that holds the file.
    /// If this is set, the object holds only the file's header, and these tensors follow it.
    std::shared_ptr<const Assembly> assembly = {};

    /// Reads a part's description.
    static Member part_from(const Json& json);
    Json json_as_part() const;
    /// Describes a file, hashing it on all threads. The hashes of its pages go to `pages`, if that is given.
    static Member of(std::string name, const ByteSource& content, const Job& job, const OutputFile* pages = nullptr);
    bool has_content_of(const Member& other) const {
      return name == other.name && size == other.size && blocks == other.blocks && !assembly && !other.assembly;
    }
    uint64_t file_size() const;
    std::string pages_object() const { return object + ".pages"; }
    /// Opens the file. Every read from the result is checked against the hashes.
    Bytes open(const Channel& channel, std::string shown_name) const;
  };

  struct Assembly {
    std::vector<AssembledTensor> tensors;
    /// The objects that the ranks wrote. All files of a snapshot have the same list.
    std::shared_ptr<const std::vector<Member>> parts;
  };

  std::vector<Member> files = {};
  /// A manifest of changed files also names those that are removed.
  std::set<std::string> removed = {};

  static Snapshot read(const Channel& channel, const StoredObject& manifest);
  std::string manifest_text() const;
  /// Applies a manifest of changed files.
  void overlay(const Snapshot& changes);
  /// The file of a name, or null.
  const Member* find(const std::string& name) const;
  /// The objects that ranks wrote for the snapshot.
  std::span<const Member> parts() const;
  /// The objects of the files, and then the parts.
  std::vector<const Member*> objects() const;
  uint64_t bytes() const;
  /// Reads every file, and fails if one is damaged.
  void check(const Channel& channel, Job& job) const;
};

/// The part of a file that one SHA-256 covers, and the letters of that hash.
constexpr uint64_t kHashedBlockBytes = 1 << 20;
constexpr uint64_t kDigestLetters = 64;
/// The smallest file that gets a page table. A smaller file is read whole as quickly as by pages.
constexpr uint64_t kSmallestPagedFile = uint64_t{16} << 20;

/// Whether a checkpoint's file may have this name in a snapshot.
bool is_snapshot_name(const std::string& name);

/// A snapshot's files, which messages call `root` or by their paths below it.
std::shared_ptr<FileTree> tree_of(std::shared_ptr<const Channel> channel, Snapshot snapshot, std::string root);

}  // namespace pt2kit
