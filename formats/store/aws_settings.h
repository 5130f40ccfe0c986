#pragma once

#include <map>
#include <string>
#include "formats/support/clock.h"
#include "formats/support/job.h"

namespace pt2kit {

struct AwsCredentials {
  std::string key_id;  // Empty if none were found. Requests are then not signed, which a public bucket allows.
  std::string secret = {};
  std::string session_token = {};
  Time expiry = INT64_MAX;
};

/// What the environment and the profile files say, read as the AWS command does.
class AwsSettings {
 public:
  AwsSettings();

  /// Empty for Amazon's own.
  std::string endpoint() const;
  std::string region() const;
  /// "path", "virtual" or "auto".
  std::string addressing_style() const;
  /// It runs the profile's `credential_process` again when what that last gave is about to expire.
  AwsCredentials credentials(const Job& job) const;

 private:
  std::string setting(const std::string& name, const std::string& usual = {}) const;

  std::string profile_name_;
  std::map<std::string, std::string> profile_;  // A nested setting is "s3.addressing_style".
};

}  // namespace pt2kit
