#include "lib/open/location.h"

#include "formats/channel/arrival.h"
#include "formats/channel/channel_writer.h"
#include "formats/channel/route.h"
#include "formats/channel/snapshot.h"
#include "formats/pt2/container.h"
#include "formats/store/store_tree.h"
#include "formats/store/url.h"
#include "formats/support/text.h"
#include "lib/edit/channel_edits.h"
#include "lib/open/checkpoint_target.h"
#include "lib/open/model_files.h"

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

bool is_web_url(const std::string& text) { return is_url(text) && lower_case(text).starts_with("http"); }

/// On the web, the version ends the URL's path, and the query stays with the channel.
std::vector<VersionedName> readings_of_web_url(const Url& url) {
  std::vector<VersionedName> readings = readings_at(url.path, 0);
  for (VersionedName& reading : readings)
    reading = {url.with_path(reading.channel) + url.query, percent_decoded(reading.version)};
  return readings;
}

std::vector<VersionedName> readings_of(const std::string& text) {
  if (is_web_url(text)) return readings_of_web_url(Url::parse(text));
  // An @ in the name of a repository on the hub introduces a revision.
  const size_t after_repository = text.find('/', text.find('/', std::string_view("hf://").size()) + 1);
  return readings_at(text, text.starts_with("hf://") ? after_repository : 1);
}

ChannelName find_channel_at(Operation& operation, const StoreAddress& address, const std::string& text) {
  const std::vector<VersionedName> readings =
      is_url(text) || !is_present(text) ? readings_of(text) : std::vector<VersionedName>();
  std::vector<std::shared_ptr<Channel>> found(readings.size() + 1);
  std::vector<std::exception_ptr> failures(found.size());
  // A remote store is asked for every reading at once, and the first reading that gives an answer counts.
  operation.transfers()->for_each(found.size(), is_url(text) ? address.store->calls_at_once() : 1, [&](size_t i) {
    try {
      found[i] = Channel::find(i == 0 ? address : find_address(readings[i - 1].channel, operation.transfers()),
                               operation.transfers());
    } catch (const Error&) {
      failures[i] = std::current_exception();
    }
  });
  for (size_t i = 0; i < found.size(); ++i) {
    if (failures[i]) std::rethrow_exception(failures[i]);
    if (found[i])
      return i == 0 ? ChannelName{found[i], std::nullopt, text}
                    : ChannelName{found[i], readings[i - 1].version, readings[i - 1].channel};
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

void check_other_files_present(const Channel& channel, const Snapshot& version) {
  channel.for_each(version.files.size(), [&](size_t i) {
    const Snapshot::Member& file = version.files[i];
    if (!file.name.empty() && !file.name.ends_with(".safetensors"))
      channel.check_present(key_below(kObjectsFolder, file.object), file.size);
  });
}

Location& locate_named(Operation& operation, const ChannelName& named, Needs needs) {
  Location* location = nullptr;
  named.channel->look_ahead(named.version, {});
  const auto attempt = [&](const LogEntry& entry) {
    Location& found = locate(operation, named.channel, entry, needs);
    if (location == nullptr) location = &found;
    if (needs == Needs::values) check_other_files_present(*named.channel, found.files);
    location = &found;
  };
  try {
    const std::optional<Delay> delay =
        read_arrived_version(*named.channel, named.version, [] { return std::string(); }, attempt);
    if (delay) operation.warn(delay_warning(*delay, location->entry.version));
  } catch (const Error& error) {
    // With no whole version to be had, the weights still serve a reader that does not need the missing file.
    if (error.kind() != ErrorKind::damaged || location == nullptr ||
        location->entry.number != named.channel->version(named.version).number)
      throw;
  }
  location->named = named;
  return *location;
}

/// Reads the beginning of each file, so that a lost file of weights is found while another snapshot can still be
/// chosen. A remote store is asked for the other files too, since they would each cost a round trip later.
void open_files(const Channel& channel, const Snapshot& version, FileTree& tree) {
  std::vector<std::pair<Bytes, bool>> files;
  for (const Snapshot::Member& file : version.files) {
    const bool is_needed = file.name.empty() || file.name.ends_with(".safetensors");
    if (is_needed || (channel.store().is_remote() && file.size <= kHashedBlockBytes))
      files.emplace_back(tree.open(file.name), is_needed);
  }
  if (!channel.store().is_remote()) return;
  channel.for_each(files.size(), [&](size_t i) {
    const Bytes& file = files[i].first;
    const std::optional<std::string> damage =
        damage_in([&] { file->read_string(0, std::min<uint64_t>(file->size(), 1)); });
    if (damage && files[i].second) fail_damaged("{}", *damage);
  });
}

bool is_named_as_model_file(const std::string& name) {
  return matches_any({"*.pt2", "*.safetensors", "*.json", "*.bin", "*.pt", "*.pth", "*.ckpt", "*.zip"}, name);
}

Location& locate_url(Operation& operation, const std::string& url, Needs needs) {
  const StoreAddress address = find_address(url, operation.transfers());
  const std::shared_ptr<FileTree> tree = tree_around(address, usual_model_files(), operation.transfers());
  const bool is_model_file = is_named_as_model_file(address.key) && tree->kind_of(address.key) == FileTree::Kind::file;
  if (const ChannelName named = is_model_file ? ChannelName() : find_channel_at(operation, address, url); named.channel)
    return locate_named(operation, named, needs);
  if (!is_model_file && tree->kind_of(address.key) == FileTree::Kind::absent)
    fail_not_found("there is no file, checkpoint or channel at {}{}", address.name(), address.store->doubt());
  return remember(operation, {.path = address.name(), .root = address.store->name_of(), .tree = tree});
}

/// Whether a path has the form OWNER/NAME, where OWNER is no folder here and NAME is no model's file.
bool looks_like_hub_id(const Path& path) {
  return path.is_relative() && std::distance(path.begin(), path.end()) == 2 && path.has_filename() &&
         !is_present(path.parent_path()) && !is_named_as_model_file(path);
}

Location& locate_anew(Operation& operation, const Path& given, Needs needs) {
  if (is_url(given.native())) return locate_url(operation, given, needs);
  std::shared_ptr<const Loan> loan = find_loan(given);
  if (const ChannelName named = loan ? ChannelName() : find_channel(operation, given); named.channel)
    return locate_named(operation, named, needs);
  if (!loan && looks_like_hub_id(given))
    fail_not_found("cannot open {0}: No such file or directory. For the model on the Hugging Face Hub, write hf://{0}",
                   given.string());
  return remember(operation, {.path = given, .loan = std::move(loan)});
}

}  // namespace

ChannelName find_channel(Operation& operation, const Path& given) {
  if (given.empty()) return {};
  return find_channel_at(operation, find_address(given, operation.transfers()), given);
}

std::string location_of_entry(const std::string& location, uint64_t number) {
  if (!is_web_url(location)) return fmt::format("{}@#{}", location, number);
  const Url url = Url::parse(location);
  return url.with_path(fmt::format("{}@%23{}", url.path, number)) + url.query;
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
      open_files(*channel, found.files, *found.tree);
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
