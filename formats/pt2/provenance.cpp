#include "formats/pt2/provenance.h"

#include <array>
#include "formats/io/crc.h"
#include "formats/io/json.h"
#include "formats/packed/chunk_codec.h"
#include "formats/support/limits.h"

namespace pt2kit {
namespace {

constexpr int64_t kProvenanceFormatVersion = 1;
constexpr size_t kProvenanceBlockBytes = 1024;

Json provenance_document(const Container& container) {
  if (!container.find(kProvenanceEntry)) return {{"format_version", kProvenanceFormatVersion}};
  const Entry& entry = container.require(kProvenanceEntry);
  return parse_json(entry.read(limits::kJsonBytes), entry.bytes->name());
}

void set_changed_elsewhere(Provenance& provenance) {
  provenance.is_changed_elsewhere = true;
  provenance.is_modified = provenance.version.has_value();
  provenance.adapters.changed_since = !provenance.adapters.empty();
}

}  // namespace

bool WeightsDigest::covers(std::string_view entry_name) {
  constexpr std::array<std::string_view, 6> kFolders{
      kWeightsFolder, kConstantsFolder,           kCompiledFolder,
      kXlFolder,      "serialized_state_dict.pt", "serialized_constants.pt"};
  return std::ranges::any_of(kFolders, [&](std::string_view folder) { return entry_name.starts_with(folder); });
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

void check_folder_digest(const Container& container, Provenance& provenance, const Job& job) {
  if (container.zip || provenance.weights_digest.empty()) return;
  WeightsDigest digest;
  for (const Entry& entry : container.entries) {
    if (WeightsDigest::covers(entry.name)) digest.add(entry.name, crc_of(*entry.bytes, job));
  }
  if (digest.text() != provenance.weights_digest) set_changed_elsewhere(provenance);
}

Provenance read_provenance(const Container& container) {
  const Json document = provenance_document(container);
  return reading_json(container.name + ": " + kProvenanceEntry, [&] {
    const int64_t format = integer_at(document, "format_version");
    if (format > kProvenanceFormatVersion)
      fail_invalid("format version {} is newer than this pt2kit knows; upgrade pt2kit", format);
    Provenance provenance;
    if (const Json& version = member_or_null(document, "version"); !version.is_null())
      provenance.version = to_text(version);
    for (const Json& model : member_or_null(document, "stand_in_inputs"))
      provenance.stand_in_inputs.insert(to_text(model));
    provenance.adapters = MergedAdapters::from(member_or_null(document, "adapters"));
    if (!provenance.describes_values()) return provenance;
    if (const Json& entry_id = member_or_null(document, "channel"); !entry_id.is_null())
      provenance.channel_entry = to_text(entry_id);
    if (const Json& digest = member_or_null(document, "weights_digest"); !digest.is_null())
      provenance.weights_digest = to_text(digest);
    if (document.contains("bases")) provenance.bases = document.at("bases").get<std::vector<std::string>>();
    provenance.is_modified = member_or_null(document, "modified") == true;
    if (provenance.weights_digest.empty()) {
      provenance.adapters.changed_since =
          !provenance.adapters.empty();  // The archive was patched by a release that kept no record of adapters.
    } else if (container.zip && digest_of(container).text() != provenance.weights_digest) {
      set_changed_elsewhere(provenance);
    }
    return provenance;
  });
}

std::string provenance_text(const Container& container, const Provenance& provenance, const WeightsDigest& digest) {
  Json document = provenance_document(container);
  document["version"] = provenance.version ? Json(*provenance.version) : Json();
  document["stand_in_inputs"] = provenance.stand_in_inputs;
  document.erase("modified");
  document.erase("channel");
  if (!provenance.channel_entry.empty()) document["channel"] = provenance.channel_entry;
  document.erase("bases");
  if (provenance.bases) document["bases"] = *provenance.bases;
  document.erase("weights_digest");
  document.erase("adapters");
  if (!provenance.adapters.empty()) document["adapters"] = provenance.adapters.json();
  if (provenance.describes_values())
    document.update({{"modified", provenance.is_modified}, {"weights_digest", digest.text()}});
  std::string text = dump_json(document);
  const auto present = container.find(kProvenanceEntry);
  // A replica has room for any version that its channel may come to have.
  const size_t block = provenance.channel_entry.empty() ? kProvenanceBlockBytes : 8 * kProvenanceBlockBytes;
  text.resize(std::max(round_up(text.size(), block), present ? container.entries[*present].bytes->size() : 0), ' ');
  return text;
}

}  // namespace pt2kit
