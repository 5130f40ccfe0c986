#include "formats/store/aws_credentials.h"

#include "formats/io/file.h"
#include "formats/io/json.h"
#include "formats/store/aws_reply.h"
#include "formats/store/url.h"
#include "formats/support/machine.h"
#include "formats/support/pattern.h"
#include "formats/support/process_wide.h"
#include "formats/support/shell.h"
#include "formats/support/text.h"

// No message here may quote what a source of credentials printed. A failure that waiting may mend has the kind `io` or
// `not_found`, so that a follower outlives it.

namespace pt2kit {
namespace {

constexpr uint64_t kMostTokenBytes = 1 << 20;

/// A platform replaces a token's file before the token expires, so the file is read for each renewal.
std::string token_in(const std::string& path) {
  return std::string(trimmed(open_bytes(with_home(path))->read_all(kMostTokenBytes)));
}

Time expiry_in(const std::string& text) { return text.empty() ? INT64_MAX : parse_time(text).value_or(0); }

AwsCredentials credentials_in_json(const Json& document, const char* token_key) {
  const auto text_at = [&](std::string_view key) {
    const Json& value = member_or_null(document, key);
    return value.is_string() ? to_text(value) : "";
  };
  return {text_at("AccessKeyId"), text_at("SecretAccessKey"), text_at(token_key), expiry_in(text_at("Expiration"))};
}

bool has_keys(const AwsCredentials& credentials) { return !credentials.key_id.empty() && !credentials.secret.empty(); }

AwsCredentials run_credential_process(const std::string& command, const Job& job) {
  std::string output;
  if (const int status = run_shell({.text = command, .output = &output}, job); status != 0)
    fail_io("the profile's credential_process ended with status {}", status);
  const Json document = Json::parse(output, nullptr, false);
  const AwsCredentials found = credentials_in_json(document, "SessionToken");
  if (member_or_null(document, "Version") != 1 || !has_keys(found))
    fail_io("the profile's credential_process did not print JSON with Version 1, AccessKeyId and SecretAccessKey");
  return found;
}

AwsCredentials assume_role(const AwsSettings& settings, const std::string& role, const std::string& token_file,
                           bool is_optional, const Transfers& transfers) {
  const std::string token = token_in(token_file);
  const std::string session = settings.value("AWS_ROLE_SESSION_NAME", "role_session_name");
  const std::string endpoint = settings.endpoint("sts");
  const std::string form = fmt::format(
      "Action=AssumeRoleWithWebIdentity&Version=2011-06-15&RoleArn={}&RoleSessionName={}&WebIdentityToken={}",
      percent_encoded(role), percent_encoded(session.empty() ? "pt2kit" : session), percent_encoded(token));
  const HttpRequest request{.name = "STS, for the role " + printable(role),
                            .url = endpoint.empty() ? amazon_endpoint("sts", settings.region()) : endpoint,
                            .method = "POST",
                            .headers = {"Content-Type: application/x-www-form-urlencoded"},
                            .body = memory_bytes("a request", form),
                            .most_bytes = kMostTokenBytes,
                            .certificates = settings.certificates(),
                            .is_optional = is_optional,
                            .follows_redirects = false,
                            .is_passing_failure =
                                [](const HttpReply& reply) {
                                  return is_word_of("IDPCommunicationError Throttling", AwsError::in(reply).code);
                                },
                            .reason_in = [&](const HttpReply& reply) { return AwsError::in(reply).text({token}); }};
  const HttpReply reply = send_request(request, transfers);
  const pugi::xml_document document = xml_of(reply);
  const pugi::xml_node keys = document.document_element().child("AssumeRoleWithWebIdentityResult").child("Credentials");
  const AwsCredentials found{keys.child_value("AccessKeyId"), keys.child_value("SecretAccessKey"),
                             keys.child_value("SessionToken"), expiry_in(keys.child_value("Expiration"))};
  if (!reply.is_success() || !has_keys(found))
    fail_io("cannot take the role {} with the token in {}: STS answered {} {}", printable(role), token_file,
            reply.status, reply.is_success() ? "with no credentials" : request.reason_in(reply));
  return found;
}

AwsCredentials ask_container(HttpRequest request, const Transfers& transfers) {
  const std::optional<std::string> file = environment("AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE");
  const std::string token = file ? token_in(*file) : environment("AWS_CONTAINER_AUTHORIZATION_TOKEN").value_or("");
  if (!token.empty()) request.headers.push_back("Authorization: " + token);
  const HttpReply reply = send_request(request, transfers);
  const AwsCredentials found = credentials_in_json(Json::parse(reply.text(), nullptr, false), "Token");
  if (!reply.is_success() || !has_keys(found))
    fail_io("{} answered {}, with no credentials", request.name, reply.status);
  return found;
}

struct FetchedCredentials {
  struct Known {
    AwsCredentials credentials;
    Time renewal = 0;
  };

  std::map<std::string, Known> by_source;
};

/// Fetches credentials again halfway to their expiry. While the old ones hold, one thread tries briefly, the others go
/// on, and a failure does no harm. `fetch` is told whether that is the case.
AwsCredentials kept_fresh(const std::string& source, const std::function<AwsCredentials(bool)>& fetch) {
  constexpr Time kLongestKept = 15L * 60 * 1000;
  constexpr Time kAfterFailure = 30L * 1000;
  const auto kept_for = [](const AwsCredentials& credentials, Time longest) {
    return FetchedCredentials::Known{credentials,
                                     time_now() + std::min((credentials.expiry - time_now()) / 2, longest)};
  };
  bool is_to_renew = false;
  AwsCredentials credentials = with_process_wide<FetchedCredentials>([&](FetchedCredentials& all) {
    FetchedCredentials::Known& known = all.by_source[source];
    if (time_now() < known.renewal) return known.credentials;
    is_to_renew = has_keys(known.credentials) && time_now() < known.credentials.expiry;
    known = is_to_renew ? kept_for(known.credentials, kAfterFailure) : kept_for(fetch(false), kLongestKept);
    return known.credentials;
  });
  if (!is_to_renew) return credentials;
  try {
    credentials = fetch(true);
    with_process_wide<FetchedCredentials>(
        [&](FetchedCredentials& all) { all.by_source[source] = kept_for(credentials, kLongestKept); });
  } catch (const Error& error) {
    if (error.kind() == ErrorKind::cancelled) throw;
  }
  return credentials;
}

[[noreturn]] void refuse_profile(const AwsSettings& settings) {
  fail_usage(
      "the profile {0} takes a role or signs in by SSO, which pt2kit leaves to the AWS command. Use another profile "
      "with: credential_process = aws configure export-credentials --profile {0}",
      printable(settings.profile_name()));
}

}  // namespace

std::optional<HttpRequest> container_credentials_request() {
  const std::optional<std::string> path = environment("AWS_CONTAINER_CREDENTIALS_RELATIVE_URI");
  if (path && !path->starts_with('/')) fail_usage("AWS_CONTAINER_CREDENTIALS_RELATIVE_URI must begin with a slash");
  const std::optional<std::string> text =
      path ? "http://169.254.170.2" + *path : environment("AWS_CONTAINER_CREDENTIALS_FULL_URI");
  if (!text) return std::nullopt;
  const Url url = Url::parse(*text);
  // The local hosts are the credential agents of ECS and EKS, and loopback. An instance's metadata service is not one.
  const bool is_local =
      Pattern(R"(169\.254\.170\.23?|\[fd00:ec2::23\]|localhost|127(\.[0-9]+){3}|\[::1\])", fail_invalid)
          .matches_whole(lower_case(url.host));
  if (!is_local && url.scheme != "https")
    fail_usage("AWS_CONTAINER_CREDENTIALS_FULL_URI must name loopback or the agent of ECS or EKS, or use https");
  return HttpRequest{.name = "the container's credential agent at " + url.origin(),
                     .url = *text,
                     .most_bytes = kMostTokenBytes,
                     .follows_redirects = false,
                     .is_to_local_agent = is_local};
}

AwsCredentials find_aws_credentials(const AwsSettings& settings, const Transfers& transfers) {
  constexpr const char* kHalfKey = "an AWS access key needs both its id and its secret, and only one is set";
  const auto variable = [](const char* name) { return std::string(trimmed(environment(name).value_or(""))); };
  const auto has = [&](const char* name) { return !settings.of_profile(name).empty(); };
  AwsCredentials found{variable("AWS_ACCESS_KEY_ID"), variable("AWS_SECRET_ACCESS_KEY"), variable("AWS_SESSION_TOKEN")};
  if (found.key_id.empty() != found.secret.empty()) fail_usage(kHalfKey);
  if (has_keys(found)) return found;

  if (has("role_arn") && (has("source_profile") || has("credential_source"))) refuse_profile(settings);
  // The AWS command would pass over a named profile's own credentials here, and sign as another identity than was
  // named.
  const bool is_named = settings.profile_name() != "default" &&
                        (has("aws_access_key_id") || has("credential_process") || has("role_arn"));
  const std::string role = settings.value(is_named ? "" : "AWS_ROLE_ARN", "role_arn");
  const std::string file =
      settings.value(is_named && !has("role_arn") ? "" : "AWS_WEB_IDENTITY_TOKEN_FILE", "web_identity_token_file");
  if (!file.empty()) {
    if (role.empty()) fail_usage("a web identity's token is given, and no role: set AWS_ROLE_ARN");
    return kept_fresh(fmt::format("role {} {} {}", role, file, settings.endpoint("sts")),
                      [&](bool is_optional) { return assume_role(settings, role, file, is_optional, transfers); });
  }
  const std::string command = settings.of_profile("credential_process");
  if (has("role_arn") || (command.empty() && (has("sso_session") || has("sso_start_url") || has("login_session"))))
    refuse_profile(settings);

  found = {settings.of_profile("aws_access_key_id"), settings.of_profile("aws_secret_access_key"),
           settings.of_profile("aws_session_token")};
  if (found.key_id.empty() != found.secret.empty()) fail_not_found(kHalfKey);
  if (has_keys(found)) return found;
  if (!command.empty())
    return kept_fresh("process " + command, [&](bool) { return run_credential_process(command, transfers.job()); });
  std::optional<HttpRequest> request = container_credentials_request();
  if (!request) return found;
  return kept_fresh("container " + request->url, [&](bool is_optional) {
    request->is_optional = is_optional;
    return ask_container(*request, transfers);
  });
}

}  // namespace pt2kit
