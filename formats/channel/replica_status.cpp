#include "formats/channel/replica_status.h"

#include "formats/io/sha256.h"
#include "formats/support/text.h"

namespace pt2kit {

std::string replica_key(const std::string& name) {
  return fmt::format("{}/{}.json", kReplicasFolder, sha256_of(as_bytes(name)));
}

ReplicaStatus ReplicaStatus::read(const Json& json) {
  const auto text_at = [&](const char* key) {
    return json.at(key).is_null() ? std::nullopt : std::optional(to_text(json.at(key)));
  };
  const auto time_or_none = [&](const char* key) {
    return json.at(key).is_null() ? std::nullopt : std::optional(time_at(json, key));
  };
  const ReplicaStatus status{name_at(json, "name"),        text_at("version"),     to_text(json.at("entry")),
                             text_at("follows"),           name_at(json, "state"), text_at("error"),
                             time_or_none("last_contact"), time_at(json),          time_or_none("next_by")};
  if (!is_word_of("starting current behind failing", status.state)) fail_damaged("its state is unknown");
  return status;
}

Json ReplicaStatus::members() const {
  const auto or_null = [](const std::optional<std::string>& text) { return text ? Json(*text) : Json(); };
  const auto time_or_null = [](std::optional<Time> given) { return given ? Json(time_text(*given)) : Json(); };
  return {{"name", name},
          {"version", or_null(version)},
          {"state", state},
          {"error", or_null(error)},
          {"last_contact", time_or_null(last_contact)},
          {"follows", or_null(follows)},
          {"entry", entry_id},
          {"time", time_text(time)},
          {"next_by", time_or_null(next_by)}};
}

}  // namespace pt2kit
