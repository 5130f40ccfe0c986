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
  const std::string body_hash = sha256_of(as_bytes(request.body));
  std::map<std::string, std::string> covered{
      {"host", url.host + url.port}, {"x-amz-content-sha256", body_hash}, {"x-amz-date", moment}};
  if (!credentials.session_token.empty()) covered["x-amz-security-token"] = credentials.session_token;

  std::vector<std::string> headers;
  std::vector<std::string> names;
  std::string lines;
  for (const auto& [name, value] : covered) {
    headers.push_back(name + ": " + value);
    names.push_back(name);
    lines += name + ":" + value + "\n";
  }
  const std::string canonical =
      fmt::format("{}\n{}\n{}\n{}\n{}\n{}", request.method, url.path, url.query.empty() ? "" : url.query.substr(1),
                  lines, join(names, ";"), body_hash);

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
