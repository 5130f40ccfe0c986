#include "formats/store/aws_settings.h"

#include "formats/io/file.h"
#include "formats/support/fail.h"
#include "formats/support/machine.h"
#include "formats/support/text.h"

namespace pt2kit {
namespace {

using Profile = std::map<std::string, std::string>;

/// Adds the settings of a section. False if the file has no such section.
bool read_section(const Path& path, const std::string& kind, const std::string& name, Profile& profile) {
  if (!is_present(path) || !std::filesystem::is_regular_file(path)) return false;
  const std::string text = open_bytes(path)->read_all(uint64_t{16} << 20);
  if (text.starts_with("\xff\xfe") || text.starts_with("\xfe\xff"))
    fail_invalid("{} looks like UTF-16; save it as UTF-8", path.string());
  bool is_found = false;
  bool is_inside = false;
  std::string group;
  size_t group_indent = 0;
  for (const std::string_view whole :
       split(std::string_view(text).substr(text.starts_with("\xef\xbb\xbf") ? 3 : 0), '\n')) {
    const std::string_view line = trimmed(whole);
    if (line.starts_with('[')) {
      const std::string_view title = trimmed(line.substr(1, line.find(']') - 1));
      const std::string_view rest = title.starts_with(kind) ? trimmed(title.substr(kind.size())) : "";
      is_inside = rest == name || rest == '"' + name + '"' || (name == "default" && title == name);
      is_found |= is_inside;
      group.clear();
    }
    const size_t equals = line.find_first_of("=:");
    if (!is_inside || equals == std::string_view::npos || line.starts_with('#') || line.starts_with(';')) continue;
    const std::string key = lower_case(trimmed(line.substr(0, equals)));
    const std::string_view value = trimmed(line.substr(equals + 1));
    const size_t indent = whole.find_first_not_of(" \t");
    if (indent <= group_indent || group.empty())
      std::tie(group, group_indent) = std::pair(value.empty() ? key + "." : "", indent);
    if (!value.empty()) profile[group + key] = value;
  }
  return is_found;
}

}  // namespace

AwsSettings::AwsSettings()
    : profile_name_(environment("AWS_PROFILE").value_or(environment("AWS_DEFAULT_PROFILE").value_or("default"))) {
  const Path config = with_home(environment("AWS_CONFIG_FILE").value_or("~/.aws/config"));
  const Path keys = with_home(environment("AWS_SHARED_CREDENTIALS_FILE").value_or("~/.aws/credentials"));
  const bool in_config = read_section(config, "profile ", profile_name_, profile_);
  Profile own;
  // A tool that rotates keys empties the file for a moment, so a follower must be able to outlive this failure.
  if (!read_section(keys, "", profile_name_, own) && !in_config && profile_name_ != "default")
    fail_not_found("AWS_PROFILE is {}, and neither {} nor {} has that profile", printable(profile_name_),
                   config.string(), keys.string());
  // The keys come whole from one file, and those of the config only if there is no process either.
  if (own.contains("aws_access_key_id") || own.contains("credential_process") ||
      profile_.contains("credential_process"))
    std::erase_if(profile_, [](const auto& setting) { return setting.first.starts_with("aws_"); });
  for (const auto& [name, value] : own) profile_[name] = value;
  if (const std::string services = of_profile("services"); !services.empty())
    read_section(config, "services ", services, profile_);
  refuse_what_is_not_honoured();
}

void AwsSettings::refuse_what_is_not_honoured() const {
  for (const auto& [variable, name] : {std::pair("AWS_USE_FIPS_ENDPOINT", "use_fips_endpoint"),
                                       {"AWS_USE_DUALSTACK_ENDPOINT", "use_dualstack_endpoint"},
                                       {"AWS_USE_DUALSTACK_ENDPOINT", "s3.use_dualstack_endpoint"},
                                       {"", "s3.use_accelerate_endpoint"}}) {
    if (is_true(variable, name))
      fail_usage(
          "pt2kit does not honour the AWS setting {}. Turn it off, and name that endpoint in AWS_ENDPOINT_URL_S3 "
          "and AWS_ENDPOINT_URL_STS",
          environment(variable) ? variable : name);
  }
  if (const std::string version = of_profile("s3.signature_version");
      !version.empty() && !is_word_of("s3v4 v4", version))
    fail_usage("pt2kit signs only by Signature Version 4, and the profile's signature_version is {}",
               printable(version));
}

std::string AwsSettings::of_profile(const std::string& name) const {
  return profile_.contains(name) ? profile_.at(name) : "";
}

std::string AwsSettings::value(const char* variable, const std::string& name) const {
  return environment(variable).value_or(of_profile(name));
}

bool AwsSettings::is_true(const char* variable, const std::string& name) const {
  return lower_case(value(variable, name)) == "true";
}

std::string AwsSettings::endpoint(const std::string& service) const {
  if (is_true("AWS_IGNORE_CONFIGURED_ENDPOINT_URLS", "ignore_configured_endpoint_urls")) return {};
  std::string url = environment(service == "s3" ? "AWS_ENDPOINT_URL_S3" : "AWS_ENDPOINT_URL_STS")
                        .value_or(value("AWS_ENDPOINT_URL", service + ".endpoint_url"));
  if (url.empty()) url = of_profile("endpoint_url");
  if (!url.empty() && !url.starts_with("https://") && !url.starts_with("http://"))
    fail_usage("the endpoint for {} must begin with https:// or http://", service == "s3" ? "S3" : "STS");
  return url;
}

std::string AwsSettings::region() const {
  std::string region = environment("AWS_REGION").value_or(value("AWS_DEFAULT_REGION", "region"));
  if (region.empty()) return "us-east-1";
  if (!is_plain_aws_name(lower_case(region))) fail_usage("'{}' is not the name of a region", printable(region));
  return region;
}

std::string amazon_endpoint(const std::string& service, const std::string& region) {
  return fmt::format("https://{}.{}.amazonaws.com{}", service, region, region.starts_with("cn-") ? ".cn" : "");
}

bool is_plain_aws_name(std::string_view name) {
  return !name.empty() && name.find_first_not_of("abcdefghijklmnopqrstuvwxyz0123456789-") == std::string_view::npos;
}

}  // namespace pt2kit
