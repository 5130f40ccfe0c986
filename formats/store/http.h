#pragma once

#include <map>
#include <string>
#include <vector>
#include "formats/store/transfers.h"

namespace pt2kit {

struct HttpReply;

struct HttpRequest {
  /// The name of the request in messages. The URL may hold secrets, and is never shown.
  std::string name = {};
  std::string url = {};
  std::string method = "GET";
  std::vector<std::string> headers = {};
  Bytes body = {};
  std::string range = {};  // A range of bytes, such as "0-99".
  /// The memory for that range. It is used only if the server sends exactly that range.
  ByteSpan into = {};
  /// A longer reply is an error.
  uint64_t most_bytes = uint64_t{64} << 20;
  /// Gives more headers, which are made anew for each attempt.
  std::function<std::vector<std::string>(const HttpRequest&)> sign = {};
  /// A file of the certificates to trust, which overrides the usual variables.
  std::string certificates = {};
  /// Whether the server may work on the request for minutes before it answers.
  bool is_slow = false;
  /// Whether the caller can do without an answer, so that the request gets one short try.
  bool is_optional = false;
  bool follows_redirects = true;
  /// Whether the URL is that of a container's credentials on this machine. Such a request passes no proxy, and it alone
  /// may reach a link-local address.
  bool is_to_local_agent = false;
  /// Recognizes a passing failure, for a service that may report one under any status.
  bool (*is_passing_failure)(const HttpReply&) = nullptr;
  /// Gives the service's own words for a failure.
  std::function<std::string(const HttpReply&)> reason_in = {};
};

struct HttpReply {
  int64_t status = 0;
  std::map<std::string, std::string> headers = {};  // The headers, by lower-case name.
  Bytes body = {};
  uint64_t bytes_into = 0;  // The bytes that went to the request's `into`, and not to `body`.
  std::string url = {};     // The URL after redirects, or the target of a redirect that was not followed.
  int64_t tries = 1;

  bool is_success() const { return status / 100 == 2; }
  bool is_redirect() const { return status / 100 == 3 && headers.contains("location"); }
  /// A header's value, or "" if the reply has no such header.
  std::string header(const std::string& name) const { return headers.contains(name) ? headers.at(name) : ""; }
  /// The seconds since 1970 of a header that is a date, or nothing.
  std::optional<int64_t> date_in(const std::string& name) const;
  std::string text() const { return body->read_string(0, body->size()); }
};

/// Fails if a redirect from one URL to another would leave TLS.
void check_redirect(const std::string& name, const std::string& from, const std::string& to);

/// Sends a request, and tries again after longer and longer pauses if the connection fails or the server is busy.
/// Returns any other reply.
HttpReply send_request(const HttpRequest& request, const Transfers& transfers);

}  // namespace pt2kit
