#include "lib/open/location.h"

#include "formats/channel/route.h"
#include "formats/channel/snapshot.h"
#include "formats/pt2/container.h"
#include "formats/store/store_tree.h"
#include "formats/store/url.h"
#include "formats/support/text.h"
#include "lib/open/checkpoint_target.h"
#include "lib/open/loans.h"
#include "lib/open/patched_storage.h"

namespace pt2kit {
namespace {

bool is_web(const std::string& text) { return lower_case(text).starts_with("http") && is_url(text); }

/// Each way to read a text as CHANNEL@VERSION. Both may hold an @ of their own.
std::vector<std::pair<std::string, std::string>> splits_of(const std::string& text) {
  const size_t end = is_web(text) ? std::min(text.find('?'), text.size()) : text.size();
  size_t start = is_web(text) ? text.find('/', text.find("://") + 3) : 1;
  if (text.starts_with("hf://")) start = text.find('/', text.find('/', 5) + 1);  // Before that, it marks a revision.
  std::vector<std::pair<std::string, std::string>> splits;
  for (size_t at = text.find('@', start); at < end; at = text.find('@', at + 1)) {
    const std::string version = text.substr(at + 1, end - at - 1);
    splits.emplace_back(text.substr(0, at) + text.substr(end), is_web(text) ? percent_decoded(version) : version);
  }
  return splits;
}

ChannelName find_channel_at(Operation& operation, const Place& place, const std::string& text) {
  if (auto channel = Channel::find(place, operation.transfers())) return {std::move(channel), std::nullopt};
  if (!is_url(text) && is_present(text)) return {};
  for (const auto& [name, version] : splits_of(text)) {
    if (auto channel = Channel::find(find_place(name, operation.transfers()), operation.transfers()))
      return {std::move(channel), version};
  }
  return {};
}

/// CHANNEL@VERSION, unless a user could mean anything else by that.
std::string root_of(const Channel& channel, const LogEntry& entry) {
  const std::string& version = entry.version;
  std::string root = channel.name() + "@" + version;
  if (printable(version) != version || version.find_first_of("/%@?#") != std::string::npos || is_present(root))
    root = fmt::format("{} (entry {})", channel.name(), entry.number);
  while (is_present(root)) root += '\'';
  return root;
}

Location& remember(Operation& operation, Location location) {
  const auto kept = std::make_shared<Location>(std::move(location));
  operation.inputs().mount(kept->root, kept->tree);
  return *(operation.locations[kept->path.native()] = kept);
}

Location& locate_named(Operation& operation, const ChannelName& named) {
  Location& location = locate(operation, named.channel, named.channel->version(named.version));
  location.named.version = named.version;
  return location;
}

Location& locate_url(Operation& operation, const std::string& url) {
  const Place place = find_place(url, operation.transfers());
  const std::shared_ptr<FileTree> tree = tree_around(place, operation.transfers());
  const bool is_named_as_file =
      matches_any({"*.pt2", "*.safetensors", "*.json", "*.bin", "*.pt", "*.pth", "*.ckpt", "*.zip"}, place.key);
  if (!is_named_as_file || tree->kind_of(place.key) != FileTree::Kind::file) {
    if (const ChannelName named = find_channel_at(operation, place, url); named.channel)
      return locate_named(operation, named);
    if (tree->kind_of(place.key) == FileTree::Kind::absent)
      fail_not_found("there is no file, checkpoint or channel at {}{}", place.name(), place.store->doubt());
  }
  return remember(operation, {.path = place.name(), .root = place.store->name_of(), .tree = tree});
}

}  // namespace

ChannelName find_channel(Operation& operation, const Path& given) {
  if (given.empty() || find_loan(given)) return {};
  return find_channel_at(operation, find_place(given, operation.transfers()), given);
}

ChannelName open_channel(Operation& operation, const Path& given) {
  const Place place = find_place(given, operation.transfers());
  ChannelName named = find_channel_at(operation, place, given);
  if (!named.channel)
    fail_not_found("{} is not a channel: it has no {}{}", place.name(), kChannelMarkerKey, place.store->doubt());
  return named;
}

Location& locate(Operation& operation, const std::shared_ptr<Channel>& channel, std::vector<LogEntry> entries) {
  const std::optional<StoredObject> manifest = channel->snapshot_of(entries.front());
  if (!manifest)
    fail_damaged("{} is damaged: its entry {} should have a snapshot", channel->name(), entries.front().number);
  const std::string root = root_of(*channel, entries.back());
  const std::shared_ptr<FileTree> tree = tree_of(channel, Snapshot::read(*channel, *manifest), root);
  Location& location = remember(
      operation,
      {.path = root, .root = root, .tree = tree, .named = {channel, std::nullopt}, .entries = std::move(entries)});
  // Any other single file could name files beside it, which lie outside the channel.
  if (tree->kind_of("") == FileTree::Kind::file &&
      (looks_like_checkpoint(root, operation.inputs()) || !is_archive_zip(read_zip(tree->open("")))))
    fail_damaged("{} is damaged: its snapshot is one file, and no archive", root);
  return location;
}

Location& locate(Operation& operation, const std::shared_ptr<Channel>& channel, const LogEntry& entry) {
  return locate(operation, channel, entries_from_base(*channel, entry));
}

Location& locate(Operation& operation, const Path& given) {
  if (const auto known = operation.locations.find(given.native()); known != operation.locations.end()) {
    if (known->second->tree) operation.inputs().mount(known->second->root, known->second->tree);
    return *known->second;
  }
  const ChannelName named = is_url(given.native()) ? ChannelName() : find_channel(operation, given);
  if (!named.channel && !is_url(given.native()))
    return *(operation.locations[given.native()] = std::make_shared<Location>(Location{given}));
  const Location& found = named.channel ? locate_named(operation, named) : locate_url(operation, given);
  return *(operation.locations[given.native()] = operation.locations.at(found.path.native()));
}

LogEntry entry_named(const ChannelName& named, const std::string& at) {
  if (named.version && !at.empty()) fail_usage("name the version either after the channel or with --at");
  return named.channel->version(at.empty() ? named.version : at);
}

void bring_to_version(Operation& operation, const Path& path, Target& target) {
  const auto known = operation.locations.find(path.native());
  if (known == operation.locations.end() || !known->second->named.channel) return;
  Location& location = *known->second;
  const Channel& channel = *location.named.channel;
  target.notes.version = location.entries.back().version;
  target.notes.is_modified = target.notes.is_changed_elsewhere = false;
  target.notes.adapters = location.entries.back().adapters;
  target.notes.channel_mark = channel.mark_of(location.entries.back());
  if (!location.needs_values || location.entries.size() == 1) return;
  if (!location.deltas) location.deltas = fetch_deltas(channel, location.entries, operation.job());
  for (auto& [index, views] : views_changed_by(*location.deltas, target)) {
    Storage& storage = target.storages[index];
    storage.bytes = patched_storage(storage.bytes, location.deltas, std::move(views));
    storage.is_patched = true;
  }
}

}  // namespace pt2kit
