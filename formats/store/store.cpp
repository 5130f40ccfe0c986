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

Bytes Store::open_hashed(const std::string& key, uint64_t size) const {
  Bytes bytes = open(key, size);
  check_size(key, bytes ? std::optional(bytes->size()) : std::nullopt, size);
  return bytes;
}

std::optional<uint64_t> Store::size_of(const std::string& key) const {
  const Bytes bytes = open(key, UINT64_MAX);
  return bytes ? std::optional(bytes->size()) : std::nullopt;
}

void Store::check_size(const std::string& key, std::optional<uint64_t> found, uint64_t size) const {
  if (!found) fail_damaged("{} is missing{}", name_of(key), doubt());
  if (*found != size)
    fail_damaged("{} is cut off or damaged: it has {} bytes, and should have {}", name_of(key), *found, size);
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
