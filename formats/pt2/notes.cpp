#include "formats/pt2/notes.h"

#include "formats/io/json.h"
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

}  // namespace

Notes read_notes(const Container& container) {
  const Json document = notes_document(container);
  return reading_json(container.name + ": " + kNotesEntry, [&] {
    const int64_t format = to_integer(document.at("format_version"));
    if (format > kNotesFormatVersion)
      fail_invalid("format version {} is newer than this pt2kit knows; upgrade pt2kit", format);
    Notes notes;
    if (const Json& version = member_or_null(document, "version"); !version.is_null()) notes.version = to_text(version);
    for (const Json& model : member_or_null(document, "stand_in_inputs")) notes.stand_in_inputs.insert(to_text(model));
    return notes;
  });
}

std::string notes_text(const Container& container, const Notes& notes) {
  Json document = notes_document(container);
  document["version"] = notes.version ? Json(*notes.version) : Json();
  document["stand_in_inputs"] = notes.stand_in_inputs;
  std::string text = dump_json(document);
  const auto present = container.find(kNotesEntry);
  text.resize(
      std::max(round_up(text.size(), kNotesBlockBytes), present ? container.entries[*present].bytes->size() : 0), ' ');
  return text;
}

}  // namespace pt2kit
