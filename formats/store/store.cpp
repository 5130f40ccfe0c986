#include "formats/store/store.h"

#include "formats/store/url.h"
#include "formats/support/fail.h"
#include "formats/support/text.h"

namespace pt2kit {

std::string key_below(std::string_view folder, std::string_view name) {
  return fmt::format("{}{}{}", folder, folder.empty() || name.empty() ? "" : "/", name);
}

std::string Store::name_of(std::string_view key) const { return key_below(name_, key); }

void Store::fail_read_only() const {
  fail_usage("{} can only be read; a channel is written in a folder or under s3://", name_);
}

std::optional<std::string> Store::read(const std::string& key, uint64_t most_bytes) const {
  const Bytes bytes = open(key, most_bytes);
  return bytes ? std::optional(bytes->read_all(most_bytes)) : std::nullopt;
}

bool Store::create(const std::string& key, std::string_view content) {
  constexpr uint64_t kMostBytes = 1 << 20;
  try {
    // A second attempt finds the key taken by the first attempt.
    return try_create(key, content) || read(key, kMostBytes) == content;
  } catch (const Error& cause) {
    std::optional<std::string> found;
    try {
      found = read(key, kMostBytes);
    } catch (const Error&) {
      Failure{cause.kind()}("{}. Whether {} was written is not known", cause.what(), name_of(key));
    }
    if (!found) throw;
    return found == content;
  }
}

bool is_url(std::string_view location) {
  const size_t end = location.find_first_not_of("ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+");
  return end != 0 && end != std::string_view::npos && location.substr(end).starts_with("://");
}

std::string shown_location(const std::string& location) {
  if (!is_url(location) || location.starts_with("s3:") || location.starts_with("hf:")) return location;
  const std::optional<Url> url = Url::find(location);
  // Any part of a malformed URL may be a password.
  if (!url) return location.substr(0, location.find(':')) + "://...";
  return url->origin() + (url->path == "/" ? "" : url->path);
}

StoreAddress find_address(const std::string& location, const std::shared_ptr<Transfers>& transfers) {
  if (!is_url(location)) return address_in_folder(location);
  const std::string scheme = lower_case(location.substr(0, location.find(':')));
  const std::string url = scheme + location.substr(scheme.size());
  if (scheme == "http" || scheme == "https") return address_on_web(url, transfers);
  if (scheme == "s3") return address_in_s3(url, transfers);
  if (scheme == "hf") return address_on_hub(url, transfers);
  fail_usage("{}:// is not a kind of store that pt2kit knows; it reads http://, https://, s3:// and hf://", scheme);
}

}  // namespace pt2kit
