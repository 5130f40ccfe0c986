#pragma once

#include "formats/channel/channel.h"
#include "formats/packed/packed_delta.h"
#include "formats/target/target.h"
#include "lib/open/loans.h"
#include "lib/open/operation.h"

namespace pt2kit {

/// A channel, and the version that follows its name.
struct ChannelName {
  std::shared_ptr<Channel> channel;
  std::optional<std::string> version;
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
  std::vector<LogEntry> entries = {};  // The entries from the snapshot's to the version's own.
  bool needs_values = true;
  std::shared_ptr<const PackedDelta> deltas = {};
};

/// Finds out what a path or a URL names, and makes its files readable through the operation's inputs. The result lives
/// as long as the operation.
Location& locate(Operation& operation, const Path& given);
Location& locate(Operation& operation, const std::shared_ptr<Channel>& channel, const LogEntry& entry);
/// Locates the version of the last of some entries, of which the first has a snapshot. The last need not be in the
/// channel yet.
Location& locate(Operation& operation, const std::shared_ptr<Channel>& channel, std::vector<LogEntry> entries);

/// Takes CHANNEL or CHANNEL@VERSION. The channel is null if `given` is neither.
ChannelName find_channel(Operation& operation, const Path& given);
/// Like `find_channel`, but fails if there is no channel.
ChannelName open_channel(Operation& operation, const Path& given);

/// The entry of the version that follows the channel's name, or of `at`, or else the newest.
LogEntry entry_named(const ChannelName& named, const std::string& at);

/// If a location is a version of a channel, turns the target that was read from its snapshot into that version.
void bring_to_version(Operation& operation, Location& location, Target& target);

}  // namespace pt2kit
