#pragma once

#include "formats/channel/snapshot.h"
#include "formats/packed/packed_delta.h"
#include "formats/target/target.h"
#include "lib/open/loans.h"
#include "lib/open/operation.h"

namespace pt2kit {

/// A channel, and the version that follows its name.
struct ChannelName {
  std::shared_ptr<Channel> channel;
  std::optional<std::string> version;
  std::string location = {};  // The text that names the channel alone. It may hold a secret.
};

/// What a user's path or URL turned out to be: local files, files in a store, a version of a channel, or tensors in
/// the caller's memory. Every reader in this folder takes one of these.
struct Location {
  /// The path under which the operation's inputs have the files. It holds no secret. Lent tensors use it only as their
  /// name.
  Path path;
  Path root = {};
  std::shared_ptr<FileTree> tree = {};  // The tree is null if the files are local.
  std::shared_ptr<const Loan> loan = {};

  // The next members are set for a version of a channel, whose snapshot is the tree.
  ChannelName named = {};
  LogEntry entry = {};
  Snapshot files = {};
  /// The way from the snapshot to the version. It is null if there is none to go, or if no values are needed.
  std::shared_ptr<const PackedDelta> deltas = {};
};

/// What a reader needs of a channel's version. With only names it gets the snapshot's values, and fetches no delta.
enum class Needs : uint8_t { values, names };

/// Finds out what a path or a URL names, and makes its files readable through the operation's inputs. The result lives
/// as long as the operation.
Location& locate(Operation& operation, const Path& given, Needs needs = Needs::values);
/// Locates the version of an entry, which need not be in the channel yet.
Location& locate(Operation& operation, const std::shared_ptr<Channel>& channel, const LogEntry& entry,
                 Needs needs = Needs::values);

/// Takes CHANNEL or CHANNEL@VERSION. The channel is null if `given` is neither.
ChannelName find_channel(Operation& operation, const Path& given);
/// Like `find_channel`, but fails if there is no channel.
ChannelName open_channel(Operation& operation, const Path& given);
/// The text that names one entry of the channel at `location`, whatever is published later.
std::string location_of_entry(const std::string& location, uint64_t number);
/// Opens the channel that a command writes to, which must be named without a version.
std::shared_ptr<Channel> open_channel_to_write(Operation& operation, const Path& given);

/// If a location is a version of a channel, turns the target that was read from its snapshot into that version.
void bring_to_version(const Location& location, Target& target);
/// Records that some weights are those of an entry.
void record_entry(const Channel& channel, const LogEntry& entry, Provenance& provenance);

}  // namespace pt2kit
