#include "formats/store/s3_uploads.h"

#include <algorithm>
#include <sstream>
#include "formats/store/network_settings.h"
#include "formats/support/fail.h"
#include "formats/support/text.h"

namespace pt2kit {
namespace {

constexpr uint64_t kLargestWholeUpload = uint64_t{8} << 20;

/// A size that gives every connection as many parts as every other, within S3's limits.
uint64_t part_bytes_for(uint64_t size) {
  constexpr uint64_t kSmallestPart = uint64_t{5} << 20;
  constexpr uint64_t kUsualPart = uint64_t{32} << 20;
  constexpr uint64_t kMostParts = 10'000;
  const uint64_t parts = round_up<uint64_t>(divide_up(size, kUsualPart), most_connections());
  return std::max(kSmallestPart, divide_up(size, std::min(parts, kMostParts)));
}

class MultipartUpload {
 public:
  MultipartUpload(const S3Client& client, const std::string& key, const Bytes& content, const Transfers& transfers)
      : client_(client), key_(key), content_(content), transfers_(transfers) {}

  void run() {
    const uint64_t part_bytes = part_bytes_for(content_->size());
    parts_.resize(divide_up(content_->size(), part_bytes));
    begin();
    try {
      transfers_.for_each(parts_.size(), most_connections(), [&](size_t i) {
        put_part(i, slice(content_, i * part_bytes, std::min(part_bytes, content_->size() - i * part_bytes)));
      });
      complete();
    } catch (const std::exception&) {
      try_to_delete(client_, key_, upload_);  // The parts of an unfinished upload are billed.
      throw;
    }
  }

 private:
  struct SentPart {
    std::string tag;
    std::string checksum;
  };

  void begin() {
    HttpRequest request{.method = "POST"};
    if (!client_.checksum_of(*zero_bytes(0)).empty()) request.headers = {"x-amz-checksum-algorithm: CRC32"};
    const HttpReply reply = client_.call(key_, {{"uploads", ""}}, request, transfers_);
    is_checksum_checked_ = reply.header("x-amz-checksum-algorithm") == "CRC32";
    upload_["uploadId"] = client_.expect("InitiateMultipartUploadResult", "write", key_, reply)
                              .document_element()
                              .child_value("UploadId");
  }

  // The signature covers a part's checksum. If the store checks that, a SHA-256 for the signature would only cost time.
  void put_part(size_t index, Bytes part) {
    const std::string checksum = client_.checksum_of(*part);
    HttpRequest request{.method = "PUT", .body = std::move(part)};
    if (!checksum.empty())
      request.headers = {"x-amz-checksum-crc32: " + checksum, "x-amz-sdk-checksum-algorithm: CRC32"};
    if (is_checksum_checked_ && !client_.settings().is_true("", "s3.payload_signing_enabled"))
      request.headers.emplace_back("x-amz-content-sha256: UNSIGNED-PAYLOAD");
    S3Client::Query query = upload_;
    query["partNumber"] = std::to_string(index + 1);
    const HttpReply reply = client_.call(key_, query, request, transfers_);
    client_.check_done("write", key_, reply);
    parts_[index] = {reply.header("etag"), checksum};
  }

  std::string list_of_parts() const {
    pugi::xml_document document;
    pugi::xml_node list = document.append_child("CompleteMultipartUpload");
    for (size_t i = 0; i < parts_.size(); ++i) {
      pugi::xml_node part = list.append_child("Part");
      part.append_child("PartNumber").text() = i + 1;
      part.append_child("ETag").text() = parts_[i].tag.c_str();
      if (!parts_[i].checksum.empty()) part.append_child("ChecksumCRC32").text() = parts_[i].checksum.c_str();
    }
    std::ostringstream text;
    document.save(text, "", pugi::format_raw | pugi::format_no_declaration);
    return text.str();
  }

  void complete() const {
    // S3 answers 200 before it begins, and puts any failure in the body.
    const auto has_failed_late = [](const HttpReply& reply) {
      return reply.is_success() ? !xml_of(reply).child("CompleteMultipartUploadResult")
                                : AwsError::in(reply).code == "RequestTimeout";
    };
    const HttpReply reply = client_.write(key_, upload_,
                                          {.method = "POST",
                                           .body = memory_bytes(key_, list_of_parts()),
                                           .is_slow = true,
                                           .is_passing_failure = has_failed_late},
                                          transfers_);
    // After a lost reply the upload is gone, and the object is there.
    if (reply.status == 404 || reply.status == 412) {
      const HttpReply found = client_.call(key_, {}, {.range = "0-0", .most_bytes = content_->size()}, transfers_);
      if (found.header("content-range") == fmt::format("bytes 0-0/{}", content_->size())) return;
    }
    client_.check_done("write", key_, reply);
  }

  const S3Client& client_;
  const std::string& key_;
  const Bytes& content_;
  const Transfers& transfers_;
  S3Client::Query upload_;
  bool is_checksum_checked_ = false;
  std::vector<SentPart> parts_;
};

void upload(const S3Client& client, const std::string& key, const Bytes& content, const Transfers& transfers) {
  if (content->size() > kLargestWholeUpload) return MultipartUpload(client, key, content, transfers).run();
  // An object's name is random, so only an earlier try of this upload can have taken it.
  const HttpReply reply = client.write(key, {}, client.put_request(content), transfers);
  if (reply.status != 412) client.check_done("write", key, reply);
}

}  // namespace

// An upload in parts takes all the connections, and each waiting object takes room in the temporary folder.
void S3Uploads::add(const std::string& key, Bytes content, const Transfers& waiter) {
  const bool is_in_parts = content->size() > kLargestWholeUpload;
  while (running_.size() >= most_connections() || (is_in_parts && std::ranges::any_of(running_, &Upload::is_in_parts)))
    wait_for_first(waiter);
  running_.push_back(
      {std::async([this, key, content = std::move(content)] { upload(client_, key, content, transfers_); }),
       is_in_parts});
}

void S3Uploads::wait_for_first(const Transfers& waiter) {
  while (running_.front().result.wait_for(Interrupt::kInterval) == std::future_status::timeout)
    waiter.check_cancelled();
  std::future<void> ended = std::move(running_.front().result);
  running_.pop_front();
  ended.get();
}

void S3Uploads::wait_for_all(const Transfers& waiter) {
  while (!running_.empty()) wait_for_first(waiter);
}

void S3Uploads::stop() noexcept {
  is_stopping_ = true;
  running_.clear();  // Each future waits for its thread.
  is_stopping_ = false;
}

void try_to_delete(const S3Client& client, const std::string& key, const S3Client::Query& query) noexcept {
  try {
    const Job uncancelled({.threads = 1});
    client.call(key, query, {.method = "DELETE", .is_optional = true}, Transfers(uncancelled));
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch)
  }
}

}  // namespace pt2kit
