#include "formats/store/aws_signature.h"

#include <fmt/chrono.h>
#include <fmt/ranges.h>
#include <openssl/hmac.h>
#include <array>
#include "formats/io/sha256.h"
#include "formats/store/url.h"
#include "formats/support/text.h"

namespace pt2kit {
namespace {

std::vector<unsigned char> hmac(const std::vector<unsigned char>& key, std::string_view text) {
  std::vector<unsigned char> code(32);
  if (HMAC(EVP_sha256(), key.data(), static_cast<int>(key.size()), reinterpret_cast<const unsigned char*>(text.data()),
           text.size(), code.data(), nullptr) == nullptr)
    throw std::bad_alloc();
  return code;
}

}  // namespace

std::vector<std::string> signature_headers(const HttpRequest& request, const AwsCredentials& credentials,
                                           const std::string& region, Time time) {
  const std::string moment = fmt::format("{:%Y%m%dT%H%M%SZ}", fmt::gmtime(time / 1000));
  const std::string scope = fmt::format("{}/{}/s3/aws4_request", moment.substr(0, 8), region);
  const Url url = Url::parse(request.url);
  std::map<std::string, std::string> covered;
  for (const std::string_view header : request.headers) {
    const std::string name = lower_case(header.substr(0, header.find(':')));
    if (name.starts_with("content-") || name.starts_with("x-amz-"))
      covered[name] = trimmed(header.substr(name.size() + 1));
  }
  std::vector<std::string> headers;
  const auto add = [&](const std::string& name, const std::string& value) {
    covered[name] = value;
    headers.push_back(name + ": " + value);
  };
  add("host", url.host + url.port);
  add("x-amz-date", moment);
  if (!credentials.session_token.empty()) add("x-amz-security-token", credentials.session_token);
  if (!covered.contains("x-amz-content-sha256"))
    add("x-amz-content-sha256", request.body ? sha256_of(*request.body) : sha256_of(ConstByteSpan()));

  std::vector<std::string> names;
  std::string lines;
  for (const auto& [name, value] : covered) {
    names.push_back(name);
    lines += name + ":" + value + "\n";
  }
  const std::string canonical =
      fmt::format("{}\n{}\n{}\n{}\n{}\n{}", request.method, url.path, url.query.empty() ? "" : url.query.substr(1),
                  lines, join(names, ";"), covered.at("x-amz-content-sha256"));

  const std::string secret = "AWS4" + credentials.secret;
  std::vector<unsigned char> key(secret.begin(), secret.end());
  for (const std::string_view part : split(scope, '/')) key = hmac(key, part);
  const std::vector<unsigned char> signature =
      hmac(key, fmt::format("AWS4-HMAC-SHA256\n{}\n{}\n{}", moment, scope, sha256_of(as_bytes(canonical))));
  headers.push_back(fmt::format("Authorization: AWS4-HMAC-SHA256 Credential={}/{}, SignedHeaders={}, Signature={:02x}",
                                credentials.key_id, scope, join(names, ";"), fmt::join(signature, "")));
  return headers;
}

}  // namespace pt2kit
