#include "formats/pt2/notes.h"

#include <array>
#include "formats/io/crc.h"
#include "formats/io/json.h"
#include "formats/packed/chunk_codec.h"
#include "formats/support/limits.h"

namespace pt2kit {
namespace {

constexpr int64_t kNotesFormatVersion = 1;
constexpr size_t kNotesBlockBytes = 1024;

Json notes_document(const Container& container) {
  if (!container.find(kNotesEntry)) return {{"format_version", kNotesFormatVersion}};
  const Entry& entry = container.require(kNotesEntry);
  return parse_json(entry.read(limits::kJsonBytes), entry.bytes->name());
}

void mark_changed_elsewhere(Notes& notes) {
  notes.is_changed_elsewhere = true;
  notes.is_modified = notes.version.has_value();
  notes.adapters.changed_since = !notes.adapters.empty();
}

}  // namespace

bool WeightsDigest::covers(std::string_view entry_name) {
  constexpr std::array<std::string_view, 6> kPlaces{
      kWeightsFolder, kConstantsFolder,           kCompiledFolder,
      kXlFolder,      "serialized_state_dict.pt", "serialized_constants.pt"};
  return std::ranges::any_of(kPlaces, [&](std::string_view place) { return entry_name.starts_with(place); });
}

void WeightsDigest::add(std::string_view entry_name, uint32_t crc) {
  if (!covers(entry_name)) return;
  std::string record(entry_name);
  append(record, crc);
  sum_ += hash_of(as_bytes(record));
}

std::string WeightsDigest::text() const { return fmt::format("{:016x}", sum_); }

WeightsDigest digest_of(const Container& container) {
  WeightsDigest digest;
  for (const Entry& entry : container.entries) digest.add(entry.name, entry.crc.value_or(0));
  return digest;
}

void check_folder_digest(const Container& container, Notes& notes, const Job& job) {
  if (container.zip || notes.weights_digest.empty()) return;
  WeightsDigest digest;
  for (const Entry& entry : container.entries) {
    if (WeightsDigest::covers(entry.name)) digest.add(entry.name, crc_of(*entry.bytes, job));
  }
  if (digest.text() != notes.weights_digest) mark_changed_elsewhere(notes);
}

Notes read_notes(const Container& container) {
  const Json document = notes_document(container);
  return reading_json(container.name + ": " + kNotesEntry, [&] {
    const int64_t format = integer_at(document, "format_version");
    if (format > kNotesFormatVersion)
      fail_invalid("format version {} is newer than this pt2kit knows; upgrade pt2kit", format);
    Notes notes;
    if (const Json& version = member_or_null(document, "version"); !version.is_null()) notes.version = to_text(version);
    for (const Json& model : member_or_null(document, "stand_in_inputs")) notes.stand_in_inputs.insert(to_text(model));
    notes.adapters = MergedAdapters::from(member_or_null(document, "adapters"));
    if (!notes.describes_values()) return notes;
    if (const Json& mark = member_or_null(document, "channel"); !mark.is_null()) notes.channel_mark = to_text(mark);
    if (const Json& digest = member_or_null(document, "weights_digest"); !digest.is_null())
      notes.weights_digest = to_text(digest);
    notes.is_modified = member_or_null(document, "modified") == true;
    if (notes.weights_digest.empty()) {
      notes.adapters.changed_since = !notes.adapters.empty();  // A release that kept no such record has patched it.
    } else if (container.zip && digest_of(container).text() != notes.weights_digest) {
      mark_changed_elsewhere(notes);
    }
    return notes;
  });
}

std::string notes_text(const Container& container, const Notes& notes, const WeightsDigest& digest) {
  Json document = notes_document(container);
  document["version"] = notes.version ? Json(*notes.version) : Json();
  document["stand_in_inputs"] = notes.stand_in_inputs;
  document.erase("modified");
  document.erase("channel");
  if (!notes.channel_mark.empty()) document["channel"] = notes.channel_mark;
  document.erase("weights_digest");
  document.erase("adapters");
  if (!notes.adapters.empty()) document["adapters"] = notes.adapters.json();
  if (notes.describes_values()) document.update({{"modified", notes.is_modified}, {"weights_digest", digest.text()}});
  std::string text = dump_json(document);
  const auto present = container.find(kNotesEntry);
  // A replica has room for any version that its channel may come to have.
  const size_t block = notes.channel_mark.empty() ? kNotesBlockBytes : 8 * kNotesBlockBytes;
  text.resize(std::max(round_up(text.size(), block), present ? container.entries[*present].bytes->size() : 0), ' ');
  return text;
}

}  // namespace pt2kit
