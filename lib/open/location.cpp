#include "lib/open/location.h"

#include "formats/channel/channel_writer.h"
#include "formats/channel/route.h"
#include "formats/channel/snapshot.h"
#include "formats/pt2/container.h"
#include "formats/store/store_tree.h"
#include "formats/store/url.h"
#include "formats/support/text.h"
#include "lib/edit/channel_edits.h"
#include "lib/open/checkpoint_target.h"

namespace pt2kit {
namespace {

/// A channel and a version that a text may name as CHANNEL@VERSION. Both may hold an @ of their own.
struct VersionedName {
  std::string channel;
  std::string version;
};

std::vector<VersionedName> readings_at(const std::string& text, size_t start) {
  std::vector<VersionedName> readings;
  for (size_t at = text.find('@', start); at != std::string::npos; at = text.find('@', at + 1))
    readings.push_back({text.substr(0, at), text.substr(at + 1)});
  return readings;
}

/// On the web, the version ends the URL's path, and the query stays with the channel.
std::vector<VersionedName> readings_of_web_url(const Url& url) {
  std::vector<VersionedName> readings = readings_at(url.path, 0);
  for (VersionedName& reading : readings)
    reading = {url.with_path(reading.channel) + url.query, percent_decoded(reading.version)};
  return readings;
}

std::vector<VersionedName> readings_of(const std::string& text) {
  if (is_url(text) && lower_case(text).starts_with("http")) return readings_of_web_url(Url::parse(text));
  // An @ in the name of a repository on the hub introduces a revision.
  const size_t after_repository = text.find('/', text.find('/', std::string_view("hf://").size()) + 1);
  return readings_at(text, text.starts_with("hf://") ? after_repository : 1);
}

ChannelName find_channel_at(Operation& operation, const StoreAddress& address, const std::string& text) {
  if (auto channel = Channel::find(address, operation.transfers())) return {std::move(channel), std::nullopt, text};
  if (!is_url(text) && is_present(text)) return {};
  for (const auto& [name, version] : readings_of(text)) {
    if (auto channel = Channel::find(find_address(name, operation.transfers()), operation.transfers()))
      return {std::move(channel), version, name};
  }
  return {};
}

/// The path under which a version's files are mounted: CHANNEL@VERSION, unless that could mean something else.
/// `is_taken` says that another entry of that name is mounted.
std::string root_of(const Channel& channel, const LogEntry& entry, bool is_taken) {
  const std::string& version = entry.version;
  std::string root = channel.name() + "@" + version;
  if (is_taken || printable(version) != version || version.find_first_of("/%@?#") != std::string::npos ||
      is_present(root))
    root = fmt::format("{} (entry {})", channel.name(), entry.number);
  while (is_present(root)) root += '\'';
  return root;
}

Location& remember(Operation& operation, Location location) {
  const auto kept = std::make_shared<Location>(std::move(location));
  if (kept->tree) operation.inputs().mount(kept->root, kept->tree);
  return operation.keep(kept);
}

Location& locate_named(Operation& operation, const ChannelName& named, Needs needs) {
  Location& location = locate(operation, named.channel, named.channel->version(named.version), needs);
  location.named.version = named.version;
  return location;
}

Location& locate_url(Operation& operation, const std::string& url, Needs needs) {
  const StoreAddress address = find_address(url, operation.transfers());
  const std::shared_ptr<FileTree> tree = tree_around(address, operation.transfers());
  const bool is_model_file =
      matches_any({"*.pt2", "*.safetensors", "*.json", "*.bin", "*.pt", "*.pth", "*.ckpt", "*.zip"}, address.key) &&
      tree->kind_of(address.key) == FileTree::Kind::file;
  if (const ChannelName named = is_model_file ? ChannelName() : find_channel_at(operation, address, url); named.channel)
    return locate_named(operation, named, needs);
  if (!is_model_file && tree->kind_of(address.key) == FileTree::Kind::absent)
    fail_not_found("there is no file, checkpoint or channel at {}{}", address.name(), address.store->doubt());
  return remember(operation, {.path = address.name(), .root = address.store->name_of(), .tree = tree});
}

Location& locate_anew(Operation& operation, const Path& given, Needs needs) {
  if (is_url(given.native())) return locate_url(operation, given, needs);
  std::shared_ptr<const Loan> loan = find_loan(given);
  if (const ChannelName named = loan ? ChannelName() : find_channel(operation, given); named.channel)
    return locate_named(operation, named, needs);
  return remember(operation, {.path = given, .loan = std::move(loan)});
}

}  // namespace

ChannelName find_channel(Operation& operation, const Path& given) {
  if (given.empty()) return {};
  return find_channel_at(operation, find_address(given, operation.transfers()), given);
}

ChannelName open_channel(Operation& operation, const Path& given) {
  const StoreAddress address = find_address(given, operation.transfers());
  ChannelName named = find_channel_at(operation, address, given);
  if (!named.channel)
    fail_not_found("{} is not a channel: it has no {}{}", address.name(), kChannelMarkerKey, address.store->doubt());
  return named;
}

std::shared_ptr<Channel> open_channel_to_write(Operation& operation, const Path& given) {
  if (auto channel = find_channel_to_write(find_address(given, operation.transfers()), operation.transfers()))
    return channel;
  const ChannelName named = open_channel(operation, given);
  if (named.version)
    fail_usage("name the channel {} without a version; 'pt2 publish --revert' and 'pt2 tag' go back to one",
               named.channel->name());
  return named.channel;
}

Location& locate(Operation& operation, const std::shared_ptr<Channel>& channel, const LogEntry& entry, Needs needs) {
  const uint64_t mounted =
      operation.mounted_entries.try_emplace(channel->name() + "@" + entry.version, entry.number).first->second;
  const std::string root = root_of(*channel, entry, mounted != entry.number);
  Location found{.path = root, .root = root, .named = {channel, std::nullopt}, .entry = entry};
  if (needs == Needs::names) {
    found.files = files_of_version(*channel, entry);
    found.tree = tree_of(channel, found.files, root);
  } else {
    with_sound_origin(*channel, entry, [&](const Origin& origin) {
      found.files = origin.files_of(*channel, entry);
      found.tree = tree_of(channel, found.files, root);
      // A lost file of weights is found now, while another snapshot can still be chosen.
      for (const Snapshot::Member& file : found.files.files) {
        if (file.name.empty() || file.name.ends_with(".safetensors")) found.tree->open(file.name);
      }
      found.deltas = origin.route.empty() ? nullptr : fetch_deltas(*channel, origin.route, entry, operation.job());
    });
  }
  Location& location = remember(operation, std::move(found));
  // Any other single file could name files beside it, which lie outside the channel.
  if (location.tree->kind_of("") == FileTree::Kind::file &&
      (looks_like_checkpoint(location, operation.inputs()) || !is_archive_zip(read_zip(location.tree->open("")))))
    fail_damaged("{} is damaged: its snapshot is one file, and no archive", root);
  return location;
}

Location& locate(Operation& operation, const Path& given, Needs needs) {
  Location*& known = operation.locations[given.native()];
  if (known == nullptr) {
    known = &locate_anew(operation, given, needs);
  } else if (known->tree) {
    operation.inputs().mount(known->root, known->tree);  // Another location may have taken the same root since.
  }
  return *known;
}

LogEntry entry_named(const ChannelName& named, const std::string& at) {
  // The ranks of one server agree on an entry, whichever tag they follow.
  if (named.version && !at.empty() && !at.starts_with('#'))
    fail_usage("name the version either after the channel or with --at");
  return named.channel->version(at.empty() ? named.version : at);
}

void record_entry(const Channel& channel, const LogEntry& entry, Provenance& provenance) {
  provenance.set_version(entry.version);
  if (entry.bases != std::vector{entry.version}) provenance.bases = entry.bases;
  provenance.is_modified = provenance.is_changed_elsewhere = false;
  provenance.adapters = entry.adapters;
  provenance.channel_entry = channel.entry_id_of(entry);
}

void bring_to_version(const Location& location, Target& target) {
  if (location.named.channel) record_entry(*location.named.channel, location.entry, target.provenance);
  if (location.deltas) patch_storages(location.deltas, target);
}

}  // namespace pt2kit
