#include "formats/store/s3_client.h"

#include <openssl/evp.h>
#include <array>
#include <utility>
#include "formats/io/crc.h"
#include "formats/store/aws_signature.h"
#include "formats/store/store.h"
#include "formats/store/url.h"
#include "formats/support/fail.h"
#include "formats/support/process_wide.h"
#include "formats/support/text.h"

namespace pt2kit {
namespace {

/// The region of each bucket that was found in another than the configured one.
struct BucketRegions {
  std::map<std::string, std::string> by_url;
};

bool is_passing_s3_failure(const HttpReply& reply) {
  return !reply.is_success() &&
         is_word_of("RequestTimeout ConditionalRequestConflict OperationAborted IncompleteBody BadDigest",
                    AwsError::in(reply).code);
}

}  // namespace

std::string S3Client::name_of(const std::string& key) const { return key_below("s3://" + bucket_, key); }

// A bucket with a dot in its name would not match Amazon's certificate as a host.
std::string S3Client::bucket_url(const std::string& region) const {
  const std::string endpoint = settings_.endpoint("s3");
  const std::string style = settings_.of_profile("s3.addressing_style");
  const bool is_virtual = style == "virtual" || (style != "path" && endpoint.empty() && is_plain_aws_name(bucket_));
  Url url = Url::parse(endpoint.empty() ? amazon_endpoint("s3", region) : endpoint);
  while (url.path.ends_with('/')) url.path.pop_back();
  if (is_virtual) url.host.insert(0, bucket_ + ".");
  return url.with_path(is_virtual ? url.path : url.path + "/" + bucket_);
}

HttpReply S3Client::send_to(const std::string& region, const std::string& key, const Query& query, HttpRequest request,
                            const Transfers& transfers) const {
  request.url = bucket_url(region) + "/" + percent_encoded(key, "/");
  for (char separator = '?'; const auto& [name, value] : query)
    request.url += std::exchange(separator, '&') + name + "=" + percent_encoded(value);
  request.sign = [&](const HttpRequest& whole) {
    const AwsCredentials credentials = find_aws_credentials(settings_, transfers);
    if (credentials.key_id.empty()) return std::vector<std::string>();
    if (const std::lock_guard lock(mutex_); std::ranges::count(secrets_, credentials.secret) == 0 ||
                                            std::ranges::count(secrets_, credentials.session_token) == 0)
      secrets_.insert(secrets_.end(), {credentials.secret, credentials.session_token});
    return signature_headers(whole, credentials, region, time_now());
  };
  request.follows_redirects = false;
  return send_request(request, transfers);
}

HttpReply S3Client::call(const std::string& key, const Query& query, HttpRequest request,
                         const Transfers& transfers) const {
  request.name = name_of(key);
  request.certificates = settings_.certificates();
  request.reason_in = [this](const HttpReply& reply) { return AwsError::in(reply).text(secrets()); };
  if (request.is_passing_failure == nullptr) request.is_passing_failure = &is_passing_s3_failure;
  if (request.method == "PUT" || request.method == "POST")
    request.headers.emplace_back("Content-Type: application/octet-stream");

  const std::string configured = settings_.region();
  const std::string url = bucket_url(configured);
  const std::string region = with_process_wide<BucketRegions>(
      [&](const BucketRegions& known) { return known.by_url.contains(url) ? known.by_url.at(url) : configured; });
  HttpReply reply = send_to(region, key, query, request, transfers);
  if (reply.is_success()) return reply;
  std::string actual = reply.header("x-amz-bucket-region");
  if (actual.empty()) actual = xml_of(reply).child("Error").child_value("Region");
  if (actual != region && is_plain_aws_name(actual)) {
    with_process_wide<BucketRegions>([&](BucketRegions& known) { known.by_url[url] = actual; });
    reply = send_to(actual, key, query, request, transfers);
  }
  if (request.method != "GET" || !reply.is_redirect()) return reply;
  // A gateway sends its readers on to a CDN, whose URL needs no credentials and must get none.
  check_redirect(request.name, url, reply.url);
  request.url = reply.url;
  return send_request(request, transfers);
}

HttpReply S3Client::write(const std::string& key, const Query& query, HttpRequest request,
                          const Transfers& transfers) const {
  HttpReply plain = call(key, query, request, transfers);
  if (AwsError::in(plain).code != "AccessDenied") return plain;
  request.headers.emplace_back("If-None-Match: *");
  HttpReply conditional = call(key, query, std::move(request), transfers);
  return conditional.is_success() || conditional.status == 412 ? conditional : plain;
}

std::string S3Client::checksum_of(const ByteSource& bytes) const {
  if (lower_case(settings_.value("AWS_REQUEST_CHECKSUM_CALCULATION", "request_checksum_calculation")) ==
      "when_required")
    return {};
  const uint32_t big_endian = __builtin_bswap32(crc_of(bytes, Job({.threads = 1})));
  std::array<unsigned char, 9> base64{};
  EVP_EncodeBlock(base64.data(), reinterpret_cast<const unsigned char*>(&big_endian), sizeof(big_endian));
  return {base64.begin(), base64.end() - 1};
}

HttpRequest S3Client::put_request(Bytes body) const {
  HttpRequest request{.method = "PUT", .body = std::move(body)};
  if (const std::string checksum = checksum_of(*request.body); !checksum.empty())
    request.headers = {"x-amz-checksum-crc32: " + checksum, "x-amz-sdk-checksum-algorithm: CRC32"};
  return request;
}

std::vector<std::string> S3Client::secrets() const {
  const std::lock_guard lock(mutex_);
  return secrets_;
}

std::string S3Client::answer_in(const HttpReply& reply, bool has_request_id) const {
  const AwsError error = AwsError::in(reply);
  const std::vector<std::string> used = secrets();
  const std::string_view advice = error.code == "SignatureDoesNotMatch"  ? ". Check the secret key"
                                  : error.code == "RequestTimeTooSkewed" ? ". Check this machine's clock"
                                  : reply.status == 403 && used.empty()
                                      ? ". No credentials were found; pt2-stores(7) says where pt2kit looks"
                                      : "";
  return fmt::format("the store answered {} {}{}", reply.status, has_request_id ? error.text(used) : error.reason(used),
                     advice);
}

void S3Client::check_done(std::string_view action, const std::string& key, const HttpReply& reply) const {
  if (reply.is_success()) return;
  if (AwsError::in(reply).code == "NoSuchBucket") fail_not_found("the bucket {} does not exist", name_of({}));
  fail_io("cannot {} {}: {}", action, name_of(key), answer_in(reply, true));
}

pugi::xml_document S3Client::expect(const char* element, std::string_view action, const std::string& key,
                                    const HttpReply& reply) const {
  check_done(action, key, reply);
  pugi::xml_document document = xml_of(reply);
  if (!document.child(element)) fail_io("cannot {} {}: the reply is not that of an S3 store", action, name_of(key));
  return document;
}

}  // namespace pt2kit
