#pragma once

#include <map>
#include <string>
#include <vector>
#include "formats/store/transfers.h"

namespace pt2kit {

struct HttpRequest {
  /// What messages call it. The URL may hold secrets, and is never shown.
  std::string name;
  std::string url;
  std::string method = "GET";
  std::vector<std::string> headers = {};
  std::string_view body = {};
  std::string range = {};  // As "0-99".
  /// A longer reply is an error.
  uint64_t most_bytes = uint64_t{64} << 20;
  /// With these it is signed for S3.
  std::string region = {};
  std::string key_id = {};
  std::string secret = {};
  bool follows_redirects = true;
  /// For a service that may report a passing failure under any status.
  bool (*is_passing_failure)(const struct HttpReply&) = nullptr;
};

struct HttpReply {
  int64_t status = 0;
  std::map<std::string, std::string> headers = {};  // By lower-case name.
  Bytes body = {};
  std::string url = {};  // After redirects.

  bool is_success() const { return status / 100 == 2; }
  /// Empty if there is none.
  std::string header(const std::string& name) const { return headers.contains(name) ? headers.at(name) : ""; }
  std::string text() const { return body->read_string(0, body->size()); }
};

/// Tries again, after longer and longer pauses, if the connection fails or the server is busy. Returns any other
/// reply.
HttpReply send_request(const HttpRequest& request, const Transfers& transfers);

}  // namespace pt2kit
