#include "formats/store/aws_settings.h"

#include <mutex>
#include "formats/io/file.h"
#include "formats/io/json.h"

#include "formats/support/after_fork.h"
#include "formats/support/fail.h"
#include "formats/support/machine.h"
#include "formats/support/shell.h"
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

// No message may quote what the command printed.
AwsCredentials run_credential_process(const std::string& command, const Job& job) {
  std::string output;
  if (const int status = run_shell({.text = command, .output = &output}, job); status != 0)
    fail_io("the profile's credential_process ended with status {}", status);
  const Json document = Json::parse(output, nullptr, false);
  const auto text_at = [&](std::string_view key) {
    const Json& value = member_or_null(document, key);
    return value.is_string() ? to_text(value) : "";
  };
  const std::string expiry = text_at("Expiration");
  const AwsCredentials found{text_at("AccessKeyId"), text_at("SecretAccessKey"), text_at("SessionToken"),
                             expiry.empty() ? INT64_MAX : parse_time(expiry).value_or(0)};
  if (member_or_null(document, "Version") != 1 || found.key_id.empty() || found.secret.empty())
    fail_invalid("the profile's credential_process did not print JSON with Version 1, AccessKeyId and SecretAccessKey");
  return found;
}

/// The credentials that each command last gave, so that a follower does not run the command for every look at its
/// channel.
struct ProcessCredentials {
  struct Known {
    AwsCredentials credentials;
    Time renewal = 0;
  };

  std::mutex mutex;
  std::map<std::string, Known>* by_command = new std::map<std::string, Known>;
  AfterFork after_fork{[this] {
    std::construct_at(&mutex);
    by_command = nullptr;  // Another thread may have been changing the map.
  }};
};

AwsCredentials credentials_from(const std::string& command, const Job& job) {
  constexpr Time kLongestKept = 15L * 60 * 1000;
  static auto* const all = new ProcessCredentials;
  const std::lock_guard lock(all->mutex);
  if (all->by_command == nullptr) all->by_command = new std::map<std::string, ProcessCredentials::Known>;
  ProcessCredentials::Known& known = (*all->by_command)[command];
  if (const Time now = time_now(); now >= known.renewal) {
    known.credentials = run_credential_process(command, job);
    known.renewal = now + std::min((known.credentials.expiry - now) / 2, kLongestKept);
  }
  return known.credentials;
}

}  // namespace

AwsSettings::AwsSettings()
    : profile_name_(environment("AWS_PROFILE").value_or(environment("AWS_DEFAULT_PROFILE").value_or("default"))) {
  const Path config = with_home(environment("AWS_CONFIG_FILE").value_or("~/.aws/config"));
  const Path keys = with_home(environment("AWS_SHARED_CREDENTIALS_FILE").value_or("~/.aws/credentials"));
  const bool in_config = read_section(config, "profile ", profile_name_, profile_);
  Profile own;
  if (!read_section(keys, "", profile_name_, own) && !in_config && profile_name_ != "default")
    fail_usage("AWS_PROFILE is {}, and neither {} nor {} has that profile", printable(profile_name_), config.string(),
               keys.string());
  // The keys come whole from one file, and those of the config only if there is no process either.
  if (own.contains("aws_access_key_id") || own.contains("credential_process") ||
      profile_.contains("credential_process"))
    std::erase_if(profile_, [](const auto& setting) { return setting.first.starts_with("aws_"); });
  for (const auto& [name, value] : own) profile_[name] = value;
  if (const std::string services = setting("services"); !services.empty())
    read_section(config, "services ", services, profile_);
}

std::string AwsSettings::setting(const std::string& name, const std::string& usual) const {
  return profile_.contains(name) ? profile_.at(name) : usual;
}

std::string AwsSettings::endpoint() const {
  return environment("AWS_ENDPOINT_URL_S3")
      .value_or(environment("AWS_ENDPOINT_URL").value_or(setting("s3.endpoint_url", setting("endpoint_url"))));
}

std::string AwsSettings::region() const {
  return environment("AWS_REGION").value_or(environment("AWS_DEFAULT_REGION").value_or(setting("region", "us-east-1")));
}

std::string AwsSettings::addressing_style() const { return setting("s3.addressing_style", "auto"); }

AwsCredentials AwsSettings::credentials(const Job& job) const {
  const auto variable = [](const char* name) { return std::string(trimmed(environment(name).value_or(""))); };
  AwsCredentials found{variable("AWS_ACCESS_KEY_ID"), variable("AWS_SECRET_ACCESS_KEY"), variable("AWS_SESSION_TOKEN")};
  if (found.key_id.empty() && found.secret.empty()) {
    if (profile_.contains("role_arn") || profile_.contains("sso_session") || profile_.contains("sso_start_url"))
      fail_usage(
          "the profile {0} takes a role or signs in by SSO, which pt2kit does not do. Use another profile with: "
          "credential_process = aws configure export-credentials --profile {0}",
          printable(profile_name_));
    found = {setting("aws_access_key_id"), setting("aws_secret_access_key"), setting("aws_session_token")};
  }
  if (found.key_id.empty() != found.secret.empty())
    fail_usage("an AWS access key needs both its id and its secret, and only one is set");
  return found.key_id.empty() && profile_.contains("credential_process")
             ? credentials_from(setting("credential_process"), job)
             : found;
}

}  // namespace pt2kit
