#pragma once

#include <map>
#include <string>
#include "formats/support/clock.h"
#include "formats/support/job.h"

namespace pt2kit {

struct AwsCredentials {
  /// The key is empty if no credentials were found. Requests are then not signed, which a public bucket allows.
  std::string key_id;
  std::string secret = {};
  std::string session_token = {};
  Time expiry = INT64_MAX;
};

/// The settings in the environment and the profile files, read as the AWS command reads them.
class AwsSettings {
 public:
  AwsSettings();

  /// The endpoint, which is empty for Amazon's own.
  std::string endpoint() const;
  std::string region() const;
  /// "path", "virtual" or "auto".
  std::string addressing_style() const;
  /// Returns credentials. The profile's `credential_process` runs again when its last answer is about to expire.
  AwsCredentials credentials(const Job& job) const;

 private:
  std::string setting(const std::string& name, const std::string& usual = {}) const;

  std::string profile_name_;
  std::map<std::string, std::string> profile_;  // A nested setting has a key such as "s3.addressing_style".
};

}  // namespace pt2kit
