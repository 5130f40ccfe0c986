#include "formats/journal/shard_update.h"

#include <fcntl.h>
#include <unistd.h>
#include "formats/io/json.h"
#include "formats/io/sniff.h"
#include "formats/journal/patch.h"
#include "formats/support/text.h"

namespace pt2kit {
namespace {

ShardUpdate read_update(const Path& lead, const Journal& journal) {
  const Json description = parse_json(journal.description(), journal.name());
  return reading_json(journal.name(), [&] {
    ShardUpdate update{.lead = lead};
    for (const auto& [name, size] : to_object(description.at("files"))) {
      if (!stays_inside(name)) fail_invalid("{} lies outside its folder", printable(name));
      update.shards.push_back({name, static_cast<uint64_t>(to_integer(size))});
    }
    for (const auto& [name, has_content] : member_or_null(description, "replaced").items()) {
      if (!stays_inside(name)) fail_invalid("{} lies outside its folder", printable(name));
      update.replaced.emplace(name, has_content == true);
    }
    if (update.shards.empty()) fail_invalid("it names no file");
    if (const Json& text = description.at("version_file"); !text.is_null())
      update.version = VersionFile::parse(to_text(text), journal.name());
    return update;
  });
}

}  // namespace

std::string ShardUpdate::description() const {
  Json files = Json::object();
  for (const Shard& shard : shards) add_member(files, shard.name, shard.size);
  Json description{{"files", std::move(files)}, {"version_file", version ? Json(version->text()) : Json()}};
  if (!replaced.empty()) description["replaced"] = replaced;
  return dump_json(description);
}

void ShardUpdate::remove_staged_files() const {
  for (const auto& [name, has_content] : replaced) unlink(staged_path(name).c_str());
}

// A file that is no longer staged was renamed by an earlier attempt.
void ShardUpdate::replace_files() const {
  for (const auto& [name, has_content] : replaced) {
    const Path path = parent_folder(lead) / name;
    const int status = has_content ? rename(staged_path(name).c_str(), path.c_str()) : unlink(path.c_str());
    if (status != 0 && errno != ENOENT) fail_errno("replace", path.string());
    sync_parent_folder(path);
  }
}

File ShardUpdate::open(size_t shard) const {
  return File::open(parent_folder(lead) / shards[shard].name, O_RDWR | O_NOFOLLOW);
}

HeaderMark ShardUpdate::mark_of(size_t shard) const {
  const Path path = parent_folder(lead) / shards[shard].name;
  if (!is_present(path)) return HeaderMark::whole;
  const Bytes file = open_bytes(path);
  return file->size() == shards[shard].size ? header_mark(file_start(*file)) : HeaderMark::whole;
}

void ShardUpdate::set_mark(size_t shard, HeaderMark mark) const {
  const File file = open(shard);
  file.write(kHeaderMarkOffset, std::as_bytes(std::span(&mark, 1)));
  file.sync();
}

void ShardUpdate::begin() const {
  for (size_t shard = 0; shard < shards.size(); ++shard) set_mark(shard, HeaderMark::changing);
}

void ShardUpdate::decide() const { set_mark(0, HeaderMark::changed); }

void ShardUpdate::clear_marks() const {
  for (size_t shard = shards.size(); shard-- > 0;) {
    if (mark_of(shard) != HeaderMark::whole) set_mark(shard, HeaderMark::whole);
  }
}

void ShardUpdate::complete() const {
  replace_files();
  if (version) {
    version->publish(lead);
  } else {
    VersionFile::remove(lead);
  }
  clear_marks();
}

void ShardUpdate::roll_back(const Journal& journal) const {
  std::vector<uint64_t> sizes;
  for (const Shard& shard : shards) sizes.push_back(shard.size);
  // One file is open at a time, and the records of each mostly lie together.
  std::optional<File> file;
  size_t current = shards.size();
  const auto turn_to = [&](size_t shard) {
    if (file) file->sync();
    current = shard;
    file.reset();
    if (shard < shards.size() && mark_of(shard) != HeaderMark::whole) file = open(shard);
  };
  journal.for_each_undo(sizes, [&](uint32_t shard, uint64_t offset, std::string_view undo) {
    if (shard != current) turn_to(shard);
    if (file) write_patch(*file, offset, undo);
  });
  turn_to(shards.size());
  clear_marks();
}

Recovery ShardUpdate::recover(const Path& lead, const Journal& journal) {
  const ShardUpdate update = read_update(lead, journal);
  const HeaderMark first = update.mark_of(0);
  // A killed run's last mark may still be only in the cache.
  if (first != HeaderMark::whole) update.set_mark(0, first);
  if (first != HeaderMark::changed) update.remove_staged_files();
  if (first == HeaderMark::changing) {
    update.roll_back(journal);
    return Recovery::rolled_back;
  }
  if (first == HeaderMark::changed) {
    update.complete();
    return Recovery::completed;
  }
  for (size_t shard = 1; shard < update.shards.size(); ++shard) {
    if (update.mark_of(shard) != HeaderMark::whole)
      fail_damaged("{} was replaced after an update was interrupted, so that cannot be recovered; fetch {} again too",
                   printable(update.shards[0].name), printable(update.shards[shard].name));
  }
  if (const Path path = parent_folder(lead) / update.shards[0].name; is_present(path))
    File::open(path, O_RDONLY).sync();
  return Recovery::not_needed;
}

}  // namespace pt2kit
