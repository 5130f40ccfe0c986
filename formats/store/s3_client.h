#pragma once

#include "formats/store/aws_credentials.h"
#include "formats/store/aws_reply.h"

namespace pt2kit {

/// Addresses, signs and sends the requests for one bucket, and words its failures. Any thread may use it.
class S3Client {
 public:
  using Query = std::map<std::string, std::string>;

  explicit S3Client(std::string bucket) : bucket_(std::move(bucket)) {}

  const AwsSettings& settings() const { return settings_; }
  std::string name_of(const std::string& key) const;

  /// Sends a request, and follows the bucket to its region, or a GET to where it is redirected.
  HttpReply call(const std::string& key, const Query& query, HttpRequest request, const Transfers& transfers) const;
  /// Like `call`, for a request that makes an object. A policy may demand that each such request is conditional, so a
  /// denied one is sent again with If-None-Match, and may then get the status 412.
  HttpReply write(const std::string& key, const Query& query, HttpRequest request, const Transfers& transfers) const;
  /// A PUT of some bytes, with the checksum that Object Lock demands.
  HttpRequest put_request(Bytes body) const;
  /// The CRC-32 of some bytes as S3 writes it, or "" if the settings turn checksums off.
  std::string checksum_of(const ByteSource& bytes) const;

  /// What the store said, for the end of a message. The id of the request makes each such text differ.
  std::string answer_in(const HttpReply& reply, bool has_request_id) const;
  /// Fails with the store's reason unless the reply is a success.
  void check_done(std::string_view action, const std::string& key, const HttpReply& reply) const;
  /// The reply's XML, whose root must be `element`.
  pugi::xml_document expect(const char* element, std::string_view action, const std::string& key,
                            const HttpReply& reply) const;

 private:
  std::string bucket_url(const std::string& region) const;
  HttpReply send_to(const std::string& region, const std::string& key, const Query& query, HttpRequest request,
                    const Transfers& transfers) const;
  std::vector<std::string> secrets() const;

  AwsSettings settings_;
  std::string bucket_;
  mutable std::mutex mutex_;
  mutable std::vector<std::string> secrets_;  // Every secret that has signed a request.
};

}  // namespace pt2kit
