#pragma once

#include <sys/socket.h>
#include <optional>
#include <string>
#include <string_view>

namespace pt2kit {

/// Escapes all but letters, digits, "-._~" and what is in `kept`.
std::string percent_encoded(std::string_view text, std::string_view kept = {});
std::string percent_decoded(std::string_view text);

/// The parts of a URL, as libcurl reads them when it makes the request. None is decoded.
struct Url {
  std::string scheme;
  std::string credentials;  // The credentials are "user:password@", or empty.
  std::string host;
  std::string port;   // With its colon, or empty.
  std::string path;   // It begins with a slash.
  std::string query;  // The query with its question mark, or empty.

  /// Parses a URL, or returns nothing if the text is malformed.
  static std::optional<Url> find(std::string_view text);
  /// Parses a URL, or fails with a message that shows none of the text, since it may hold a password.
  static Url parse(std::string_view text);

  /// "https://host:port", without any user and password.
  std::string origin() const { return scheme + "://" + host + port; }
  /// The URL with another path and no query.
  std::string with_path(std::string_view other) const {
    return scheme + "://" + credentials + host + port + std::string(other);
  }
};

/// Whether an address is one at which clouds hand out a machine's credentials.
bool is_metadata_address(const sockaddr& address);

/// Whether a URL's host is such an address, as far as can be told without looking a name up.
bool names_metadata_host(std::string_view url);

}  // namespace pt2kit
