#include <algorithm>
#include <mutex>
#include <pugixml.hpp>
#include <set>
#include <sstream>
#include <utility>
#include "formats/store/aws_settings.h"
#include "formats/store/aws_signature.h"
#include "formats/store/remote_store.h"
#include "formats/store/url.h"
#include "formats/support/fail.h"
#include "formats/support/limits.h"
#include "formats/support/text.h"

namespace pt2kit {
namespace {

using Query = std::map<std::string, std::string>;

pugi::xml_document xml_of(const HttpReply& reply) {
  pugi::xml_document document;
  const std::string text = reply.text();
  document.load_buffer(text.data(), text.size(), pugi::parse_default | pugi::parse_ws_pcdata_single);
  return document;
}

std::string error_code_of(const HttpReply& reply) { return xml_of(reply).child("Error").child_value("Code"); }

bool is_passing_s3_failure(const HttpReply& reply) {
  return !reply.is_success() &&
         is_word_of("RequestTimeout ConditionalRequestConflict OperationAborted IncompleteBody", error_code_of(reply));
}

bool is_plain_name(std::string_view name) {
  return !name.empty() && name.find_first_not_of("abcdefghijklmnopqrstuvwxyz0123456789-") == std::string_view::npos;
}

/// One bucket.
class S3Store final : public RemoteStore {
 public:
  S3Store(const std::string& bucket, const std::shared_ptr<Transfers>& transfers)
      : RemoteStore("s3://" + bucket, transfers), bucket_(bucket), region_(settings_.region()) {}

  std::optional<std::vector<Item>> list(const std::string& folder) const override {
    const std::string prefix = folder.empty() ? "" : folder + "/";
    constexpr size_t kMostPages = 10'000;
    std::vector<Item> items;
    std::set<std::string> tokens;
    // XML cannot hold every character that a key can.
    for (Query query{{"list-type", "2"}, {"delimiter", "/"}, {"encoding-type", "url"}, {"prefix", prefix}};;) {
      const HttpReply reply = call({}, query, {.name = name_of(folder)});
      if (error_code_of(reply) == "AccessDenied") return std::nullopt;
      const pugi::xml_document document = expect("ListBucketResult", "list", folder, reply);
      const pugi::xml_node page = document.document_element();
      for (const pugi::xml_node node : page.children()) {
        std::string key = node.child_value(node.name() == std::string_view("Contents") ? "Key" : "Prefix");
        if (page.child_value("EncodingType") == std::string_view("url")) {
          std::ranges::replace(key, '+', ' ');
          key = percent_decoded(key);
        }
        if (key.size() > prefix.size() && key.starts_with(prefix))
          items.push_back({key.substr(prefix.size()), node.child("Size").text().as_ullong()});
      }
      if (!page.child("IsTruncated").text().as_bool()) return items;
      const std::string token = page.child_value("NextContinuationToken");
      if (token.empty() || !tokens.insert(token).second || tokens.size() >= kMostPages ||
          items.size() > limits::kEntries)
        fail_io("the listing of {} does not end", name_of(folder));
      query["continuation-token"] = token;
    }
  }

  std::string doubt() const override {
    return was_denied_ ? "; the store answered AccessDenied, so it may only be closed to you" + lack_of_credentials()
                       : "";
  }

  void check_writable() const override {}

  std::unique_ptr<OutputFile> begin(const std::string& /*key*/) override {
    return std::make_unique<OutputFile>(scratch_folder() / "pt2kit-upload", OutputFile::Links::replace);
  }

  void finish(const std::string& key, OutputFile& file) override {
    constexpr uint64_t kMostParts = 10'000;
    const Bytes content = file_bytes(file.file().duplicate());
    const uint64_t part_bytes = std::max(uint64_t{8} << 20, divide_up(content->size(), kMostParts));
    if (content->size() <= part_bytes) return put(key, content->read_all(part_bytes));
    const HttpReply begun = call(key, {{"uploads", ""}}, {.name = name_of(key), .method = "POST"});
    const Query upload{
        {"uploadId",
         expect("InitiateMultipartUploadResult", "write", key, begun).document_element().child_value("UploadId")}};
    try {
      complete(key, upload, put_parts(key, upload, *content, part_bytes), content->size());
    } catch (const Error&) {
      abort_upload(key, upload);
      throw;
    }
  }

  void put(const std::string& key, std::string_view content) override {
    check_done("write", key, call(key, {}, {.name = name_of(key), .method = "PUT", .body = content}));
  }

  void check_creates_once(const std::string& key, std::string_view content) override {
    if (try_create(key, content))
      refuse(
          "the store of {} ignores conditional writes (If-None-Match), so racing publishers could overwrite each "
          "other's versions; use one that honours them",
          name_of());
  }

  void remove(const std::string& key) override {
    const HttpReply reply = call(key, {}, {.name = name_of(key), .method = "DELETE"});
    if (reply.status != 404) check_done("remove", key, reply);
  }

  // Only the first page of uploads is discarded, and the next prune takes the rest. A store or a policy may forbid the
  // listing.
  void discard_unfinished(const std::string& folder, Time before) override {
    const pugi::xml_document document =
        xml_of(call({}, {{"uploads", ""}, {"prefix", folder + "/"}}, {.name = name_of(folder)}));
    for (const pugi::xml_node upload : document.document_element().children("Upload")) {
      const std::string key = upload.child_value("Key");
      if (key.starts_with(folder + "/") && parse_time(upload.child_value("Initiated")).value_or(before) < before)
        abort_upload(key, {{"uploadId", upload.child_value("UploadId")}});
    }
  }

 private:
  bool try_create(const std::string& key, std::string_view content) override {
    const HttpReply reply =
        call(key, {}, {.name = name_of(key), .method = "PUT", .headers = {"If-None-Match: *"}, .body = content});
    if (reply.status == 412) return false;
    if (reply.status == 501)
      refuse("the store of {} has no conditional writes (If-None-Match), which a channel needs", name_of());
    check_done("write", key, reply);
    return true;
  }

  std::vector<std::string> put_parts(const std::string& key, const Query& upload, const ByteSource& content,
                                     uint64_t part_bytes) const {
    std::vector<std::string> tags(divide_up(content.size(), part_bytes));
    transfers().for_each(tags.size(), [&](size_t i) {
      const std::string part =
          content.read_string(i * part_bytes, std::min(part_bytes, content.size() - i * part_bytes));
      Query query = upload;
      query["partNumber"] = std::to_string(i + 1);
      const HttpReply reply = call(key, query, {.name = name_of(key), .method = "PUT", .body = part});
      check_done("write", key, reply);
      tags[i] = reply.header("etag");
    });
    return tags;
  }

  void complete(const std::string& key, const Query& upload, const std::vector<std::string>& tags,
                uint64_t size) const {
    pugi::xml_document document;
    pugi::xml_node parts = document.append_child("CompleteMultipartUpload");
    for (size_t i = 0; i < tags.size(); ++i) {
      pugi::xml_node part = parts.append_child("Part");
      part.append_child("PartNumber").text() = i + 1;
      part.append_child("ETag").text() = tags[i].c_str();
    }
    std::ostringstream body;
    document.save(body, "", pugi::format_raw | pugi::format_no_declaration);
    // S3 answers 200 before it begins, and puts any failure in the body.
    const auto has_failed_late = [](const HttpReply& reply) {
      return reply.is_success() ? !xml_of(reply).child("CompleteMultipartUploadResult") : is_passing_s3_failure(reply);
    };
    const HttpReply reply = call(key, upload,
                                 {.name = name_of(key),
                                  .method = "POST",
                                  .body = body.view(),
                                  .is_slow = true,
                                  .is_passing_failure = has_failed_late});
    // After a lost reply the upload is gone, and the object is there.
    const Bytes object = reply.status == 404 ? open(key, size) : nullptr;
    if (!object || object->size() != size) check_done("write", key, reply);
  }

  void abort_upload(const std::string& key, const Query& upload) const {
    try {
      call(key, upload, {.name = name_of(key), .method = "DELETE"});
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): a later prune tries again.
    }
  }

  /// A bucket with a dot in its name would not match Amazon's certificate as a host.
  std::string bucket_url(const std::string& region) const {
    std::string endpoint = settings_.endpoint();
    const std::string style = settings_.addressing_style();
    const bool is_virtual = style == "virtual" || (style != "path" && endpoint.empty() && is_plain_name(bucket_));
    if (endpoint.empty())
      endpoint = fmt::format("https://s3.{}.amazonaws.com{}", region, region.starts_with("cn-") ? ".cn" : "");
    if (!endpoint.starts_with("https://") && !endpoint.starts_with("http://"))
      fail_usage("the S3 endpoint must begin with https:// or http://");
    Url url = Url::parse(endpoint);
    while (url.path.ends_with('/')) url.path.pop_back();
    if (is_virtual) url.host.insert(0, bucket_ + ".");
    return url.with_path(is_virtual ? url.path : url.path + "/" + bucket_);
  }

  HttpReply send_to(const std::string& region, const std::string& key, const Query& query, HttpRequest request) const {
    if (!is_plain_name(lower_case(region))) fail_usage("'{}' is not the name of a region", printable(region));
    request.url = bucket_url(region) + "/" + percent_encoded(key, "/");
    for (char separator = '?'; const auto& [name, value] : query)
      request.url += std::exchange(separator, '&') + name + "=" + percent_encoded(value);
    request.sign = [&](const HttpRequest& whole) {
      const AwsCredentials credentials = settings_.credentials(transfers().job());
      return credentials.key_id.empty() ? std::vector<std::string>()
                                        : signature_headers(whole, credentials, region, time_now());
    };
    request.certificates_variable = "AWS_CA_BUNDLE";
    request.follows_redirects = false;
    if (request.is_passing_failure == nullptr) request.is_passing_failure = &is_passing_s3_failure;
    if (request.method == "PUT" || request.method == "POST")
      request.headers.emplace_back("Content-Type: application/octet-stream");
    return send_request(request, transfers());
  }

  /// Asks again if the bucket turns out to be in another region.
  HttpReply call(const std::string& key, const Query& query, const HttpRequest& request) const {
    std::unique_lock lock(mutex_);
    const std::string region = region_;
    lock.unlock();
    HttpReply reply = send_to(region, key, query, request);
    if (reply.is_success()) return reply;
    std::string actual = reply.header("x-amz-bucket-region");
    if (actual.empty()) actual = xml_of(reply).child("Error").child_value("Region");
    if (actual == region || !is_plain_name(actual)) return reply;
    lock.lock();
    region_ = actual;
    lock.unlock();
    return send_to(actual, key, query, request);
  }

  HttpReply send_for(const std::string& key, HttpRequest request) const override {
    return key.empty() ? HttpReply{.status = 404, .body = memory_bytes(name_of(), {})} : call(key, {}, request);
  }

  // Whoever may not list a bucket is denied a key that it lacks.
  void check_absent(const std::string& key, const HttpReply& reply) const override {
    const std::string code = error_code_of(reply);
    if (code == "AccessDenied") was_denied_ = true;
    if (code != "AccessDenied" && (reply.status != 404 || code == "NoSuchBucket")) check_done("read", key, reply);
  }

  std::string lack_of_credentials() const {
    return settings_.credentials(transfers().job()).key_id.empty()
               ? ". No credentials were found in the environment or the profile"
               : "";
  }

  // The rest of an error may repeat the request with its token, so only its code is shown.
  void check_done(std::string_view action, const std::string& key, const HttpReply& reply) const {
    if (reply.is_success()) return;
    const std::string code = error_code_of(reply);
    if (code == "NoSuchBucket") fail_not_found("the bucket {} does not exist", name_of());
    const std::string advice = code == "SignatureDoesNotMatch"  ? ". Check the secret key"
                               : code == "RequestTimeTooSkewed" ? ". Check this machine's clock"
                               : reply.status == 403            ? lack_of_credentials()
                                                                : "";
    fail_io("cannot {} {}: the store answered {} {}{}", action, name_of(key), reply.status, printable(code), advice);
  }

  pugi::xml_document expect(const char* element, std::string_view action, const std::string& key,
                            const HttpReply& reply) const {
    check_done(action, key, reply);
    pugi::xml_document document = xml_of(reply);
    if (!document.child(element)) fail_io("cannot {} {}: the reply is not that of an S3 store", action, name_of(key));
    return document;
  }

  AwsSettings settings_;
  std::string bucket_;
  mutable std::mutex mutex_;
  mutable std::string region_;
  mutable std::atomic<bool> was_denied_ = false;
};

}  // namespace

StoreAddress address_in_s3(const std::string& url, const std::shared_ptr<Transfers>& transfers) {
  constexpr size_t kBucket = 5;
  const size_t slash = std::min(url.find('/', kBucket), url.size());
  const std::string bucket = url.substr(kBucket, slash - kBucket);
  if (bucket.empty() || percent_encoded(bucket) != bucket)
    fail_usage("an S3 location has the form s3://BUCKET/PREFIX, with no key or password in it");
  std::string key = url.substr(std::min(slash + 1, url.size()));
  while (key.ends_with('/')) key.pop_back();
  return {std::make_shared<S3Store>(bucket, transfers), key};
}

}  // namespace pt2kit
