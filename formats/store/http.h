#pragma once

#include <map>
#include <string>
#include <vector>
#include "formats/store/transfers.h"

namespace pt2kit {

struct HttpRequest {
  /// The name of the request in messages. The URL may hold secrets, and is never shown.
  std::string name;
  std::string url;
  std::string method = "GET";
  std::vector<std::string> headers = {};
  std::string_view body = {};
  std::string range = {};  // A range of bytes, such as "0-99".
  /// A longer reply is an error.
  uint64_t most_bytes = uint64_t{64} << 20;
  /// Gives more headers, which are made anew for each attempt.
  std::function<std::vector<std::string>(const HttpRequest&)> sign = {};
  /// One more variable that may name the certificates to trust.
  const char* certificates_variable = "";
  /// Whether the server may work on the request for minutes before it answers.
  bool is_slow = false;
  bool follows_redirects = true;
  /// Recognizes a passing failure, for a service that may report one under any status.
  bool (*is_passing_failure)(const struct HttpReply&) = nullptr;
};

struct HttpReply {
  int64_t status = 0;
  std::map<std::string, std::string> headers = {};  // The headers, by lower-case name.
  Bytes body = {};
  std::string url = {};  // The URL after redirects, or the target of a redirect that was not followed.

  bool is_success() const { return status / 100 == 2; }
  /// A header's value, or "" if the reply has no such header.
  std::string header(const std::string& name) const { return headers.contains(name) ? headers.at(name) : ""; }
  std::string text() const { return body->read_string(0, body->size()); }
};

/// Sends a request, and tries again after longer and longer pauses if the connection fails or the server is busy.
/// Returns any other reply.
HttpReply send_request(const HttpRequest& request, const Transfers& transfers);

}  // namespace pt2kit
