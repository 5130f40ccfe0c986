#pragma once

#include "formats/store/aws_settings.h"
#include "formats/store/http.h"
#include "formats/support/clock.h"

namespace pt2kit {

struct AwsCredentials {
  /// The key is empty if no credentials were found. Requests are then not signed, which a public bucket allows.
  std::string key_id;
  std::string secret = {};
  std::string session_token = {};
  Time expiry = INT64_MAX;
};

/// Finds credentials in the order that pt2-stores(7) gives, and never asks an instance's metadata. The process keeps
/// those that it has fetched, and renews them before they expire.
AwsCredentials find_aws_credentials(const AwsSettings& settings, const Transfers& transfers);

/// The request for a container's credentials, or nothing if the platform has set no variable for them.
std::optional<HttpRequest> container_credentials_request();

}  // namespace pt2kit
