#pragma once

#include <map>
#include <string>

namespace pt2kit {

/// The settings in the environment and the profile files, read as the AWS command reads them.
class AwsSettings {
 public:
  /// Fails on a setting that would send requests elsewhere, and that pt2kit does not honour.
  AwsSettings();

  const std::string& profile_name() const { return profile_name_; }
  /// A setting of the profile, or "". A nested setting has a name such as "s3.addressing_style".
  std::string of_profile(const std::string& name) const;
  /// An environment variable, or else a setting of the profile, or "".
  std::string value(const char* variable, const std::string& name) const;
  bool is_true(const char* variable, const std::string& name) const;

  /// The endpoint of "s3" or "sts", which is empty for Amazon's own.
  std::string endpoint(const std::string& service) const;
  std::string region() const;
  std::string certificates() const { return value("AWS_CA_BUNDLE", "ca_bundle"); }

 private:
  void refuse_what_is_not_honoured() const;

  std::string profile_name_;
  std::map<std::string, std::string> profile_;
};

/// Amazon's own endpoint for a service in a region.
std::string amazon_endpoint(const std::string& service, const std::string& region);

/// Whether a name has only the letters of a region, or of a bucket that can be a host.
bool is_plain_aws_name(std::string_view name);

}  // namespace pt2kit
