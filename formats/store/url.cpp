#include "formats/store/url.h"

#include <fmt/format.h>
#include <netdb.h>
#include <netinet/in.h>
#include <charconv>
#include <cstring>
#include "formats/store/curl.h"
#include "formats/support/fail.h"
#include "formats/support/text.h"

namespace pt2kit {

std::string percent_encoded(std::string_view text, std::string_view kept) {
  constexpr std::string_view kPlain = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789-._~";
  std::string encoded;
  for (const char letter : text) {
    const bool is_kept = kPlain.find(letter) != std::string_view::npos || kept.find(letter) != std::string_view::npos;
    encoded += is_kept ? std::string(1, letter) : fmt::format("%{:02X}", static_cast<unsigned char>(letter));
  }
  return encoded;
}

std::string percent_decoded(std::string_view text) {
  std::string decoded;
  for (size_t i = 0; i < text.size(); ++i) {
    unsigned char code = 0;
    const char* digits = text.data() + i + 1;
    const bool is_escape =
        text[i] == '%' && i + 2 < text.size() && std::from_chars(digits, digits + 2, code, 16).ptr == digits + 2;
    decoded += is_escape ? static_cast<char>(code) : text[i];
    if (is_escape) i += 2;
  }
  return decoded;
}

std::optional<Url> Url::find(std::string_view text) {
  const std::unique_ptr<CURLU, decltype(curl().free_url)> handle(curl().new_url(), curl().free_url);
  if (!handle) throw std::bad_alloc();
  constexpr unsigned kAsItIs = CURLU_NON_SUPPORT_SCHEME | CURLU_PATH_AS_IS | CURLU_ALLOW_SPACE;
  if (curl().set_url(handle.get(), CURLUPART_URL, std::string(text).c_str(), kAsItIs) != CURLUE_OK) return std::nullopt;
  const auto part = [&](CURLUPart which, std::string_view prefix = {}) {
    char* found = nullptr;
    curl().get_url(handle.get(), which, &found, 0);
    const std::unique_ptr<char, decltype(curl().free_text)> owned(found, curl().free_text);
    return owned ? std::string(prefix) + owned.get() : std::string();
  };
  const std::string user = part(CURLUPART_USER) + part(CURLUPART_PASSWORD, ":");
  return Url{.scheme = part(CURLUPART_SCHEME),
             .credentials = user.empty() ? "" : user + "@",
             .host = part(CURLUPART_HOST),
             .port = part(CURLUPART_PORT, ":"),
             .path = part(CURLUPART_PATH),
             .query = part(CURLUPART_QUERY, "?")};
}

Url Url::parse(std::string_view text) {
  std::optional<Url> url = find(text);
  // libcurl would take the path of "http:///models/x" for a server, and an unset variable leaves such a URL.
  if (!url || text.substr(url->scheme.size()).starts_with(":///"))
    fail_usage("a URL is malformed or names no server; a password in it must be written with percent escapes");
  return std::move(*url);
}

bool is_metadata_address(const sockaddr& address) {
  using namespace std::string_view_literals;
  std::string_view bytes;
  if (address.sa_family == AF_INET) {
    bytes = {reinterpret_cast<const char*>(&reinterpret_cast<const sockaddr_in&>(address).sin_addr), 4};
  } else if (address.sa_family == AF_INET6) {
    const in6_addr& wide = reinterpret_cast<const sockaddr_in6&>(address).sin6_addr;
    bytes = {reinterpret_cast<const char*>(&wide), 16};
    // The addresses are Amazon's fd00:ec2::/32, Google's fd20:ce::/32, and all link-local ones.
    if (!IN6_IS_ADDR_V4MAPPED(&wide))
      return bytes.starts_with("\xfd\x00\x0e\xc2"sv) || bytes.starts_with("\xfd\x20\x00\xce"sv) ||
             IN6_IS_ADDR_LINKLOCAL(&wide);
    bytes.remove_prefix(12);
  }
  // The addresses are 169.254.0.0/16, and Alibaba's 100.100.100.200.
  return bytes.starts_with("\xa9\xfe") || bytes == "\x64\x64\x64\xc8";
}

bool names_metadata_host(std::string_view url) {
  if (url.starts_with("//")) return names_metadata_host(fmt::format("http:{}", url));
  const std::optional<Url> parts = Url::find(url);
  if (!parts) return false;
  std::string host = lower_case(percent_decoded(parts->host));
  if (host.starts_with('[')) host = host.substr(1, host.size() - 2);
  if (host.ends_with('.')) host.pop_back();
  addrinfo hints{};
  hints.ai_flags = AI_NUMERICHOST;
  addrinfo* found = nullptr;
  if (getaddrinfo(host.c_str(), nullptr, &hints, &found) != 0)
    return is_word_of("metadata metadata.google.internal metadata.goog instance-data instance-data.ec2.internal", host);
  const bool is_metadata = is_metadata_address(*found->ai_addr);
  freeaddrinfo(found);
  return is_metadata;
}

}  // namespace pt2kit
