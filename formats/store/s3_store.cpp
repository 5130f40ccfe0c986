#include <algorithm>
#include <set>
#include "formats/store/remote_store.h"
#include "formats/store/s3_uploads.h"
#include "formats/store/url.h"
#include "formats/support/fail.h"
#include "formats/support/limits.h"
#include "formats/support/pattern.h"
#include "formats/support/text.h"

namespace pt2kit {
namespace {

/// One bucket.
class S3Store final : public RemoteStore {
 public:
  S3Store(const std::string& bucket, const std::shared_ptr<Transfers>& transfers)
      : RemoteStore("s3://" + bucket, transfers, {.takes_ranges = true}), client_(bucket) {}

  std::optional<std::vector<Item>> list(const std::string& folder) const override {
    const std::string prefix = folder.empty() ? "" : folder + "/";
    constexpr size_t kMostPages = 10'000;
    std::vector<Item> items;
    std::set<std::string> tokens;
    // XML cannot hold every character that a key can.
    for (S3Client::Query query{{"list-type", "2"}, {"delimiter", "/"}, {"encoding-type", "url"}, {"prefix", prefix}};
         ;) {
      const HttpReply reply = client_.call({}, query, {}, transfers());
      if (!reply.is_success() && AwsError::in(reply).code == "AccessDenied") return std::nullopt;
      const pugi::xml_document document = client_.expect("ListBucketResult", "list", folder, reply);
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

  void check_writable() const override {}

  std::unique_ptr<OutputFile> begin(const std::string& /*key*/) override {
    return OutputFile::scratch("pt2kit-upload");
  }

  void finish(const std::string& key, OutputFile& file) override { upload(key, file_bytes(file.file().duplicate())); }

  void upload(const std::string& key, const Bytes& content) override { uploads_.add(key, content, transfers()); }

  void wait_for_objects() override { uploads_.wait_for_all(transfers()); }

  void abandon(const std::vector<std::string>& keys) noexcept override {
    uploads_.stop();
    try {
      Job({.threads = calls_at_once()}).for_each(keys.size(), [&](size_t i) { try_to_delete(client_, keys[i], {}); });
    } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): a prune removes them.
    }
  }

  void put(const std::string& key, std::string_view content) override {
    const HttpReply reply = client_.write(key, {}, put_request(key, content), transfers());
    if (reply.status == 412)
      fail_io("cannot replace {}: the bucket's policy allows only writes with If-None-Match", name_of(key));
    client_.check_done("write", key, reply);
  }

  // After a timeout or a 5xx a write may still land, and a later try of it gets 412. So only the object can settle it.
  bool create(const std::string& key, std::string_view content) override {
    std::optional<HttpReply> reply;
    std::string cause = fmt::format("{} is taken, and cannot be read back", name_of(key));
    try {
      reply = put_if_absent(key, content);
      if (reply->is_success()) return true;
      if (reply->status != 412) client_.check_done("write", key, *reply);
    } catch (const Error& error) {
      if (error.kind() == ErrorKind::cancelled) fail_interrupted(key);
      if (error.kind() != ErrorKind::io || (reply && reply->tries == 1)) throw;
      cause = error.what();
    }
    if (const std::optional<std::string> found = read_back(key)) return found == content;
    fail_io("{}. Whether {} was written is not known", cause, name_of(key));
  }

  void check_creates_once(const std::string& key, std::string_view content) override {
    const HttpReply reply = put_if_absent(key, content);
    if (reply.status == 412) return;
    client_.check_done("write", key, reply);
    refuse(
        "the store of {} ignores conditional writes (If-None-Match), so racing publishers could overwrite each "
        "other's versions; use one that honours them",
        name_of());
  }

  bool remove(const std::string& key) override {
    const HttpReply reply = client_.call(key, {}, {.method = "DELETE"}, transfers());
    if (reply.status != 404) client_.check_done("remove", key, reply);
    return reply.header("x-amz-delete-marker") != "true";
  }

  // Only the first page of uploads is discarded, and the next prune takes the rest. A store or a policy may forbid the
  // listing.
  void discard_unfinished(const std::string& folder, Time before) override {
    const pugi::xml_document document =
        xml_of(client_.call({}, {{"uploads", ""}, {"prefix", folder + "/"}}, {}, transfers()));
    for (const pugi::xml_node upload : document.document_element().children("Upload")) {
      transfers().check_cancelled();
      const std::string key = upload.child_value("Key");
      if (key.starts_with(folder + "/") && parse_time(upload.child_value("Initiated")).value_or(before) < before)
        try_to_delete(client_, key, {{"uploadId", upload.child_value("UploadId")}});
    }
  }

 private:
  [[noreturn]] void fail_interrupted(const std::string& key) const {
    fail_cancelled("interrupted. Whether {} was written is not known", name_of(key));
  }

  HttpRequest put_request(const std::string& key, std::string_view content) const {
    return client_.put_request(memory_bytes(key, std::string(content)));
  }

  HttpReply put_if_absent(const std::string& key, std::string_view content) const {
    HttpRequest request = put_request(key, content);
    request.headers.emplace_back("If-None-Match: *");
    HttpReply reply = client_.call(key, {}, std::move(request), transfers());
    if (reply.status == 501)
      refuse("the store of {} has no conditional writes (If-None-Match), which a channel needs: {}", name_of(),
             client_.answer_in(reply, true));
    return reply;
  }

  /// Reads an object that may have just been written. Some stores say for a moment that it is absent.
  std::optional<std::string> read_back(const std::string& key) const {
    constexpr uint64_t kMostBytes = 1 << 20;
    try {
      for (int64_t tries = 1;; ++tries) {
        const HttpReply reply = send_for(key, {.headers = {"Cache-Control: no-cache"}, .most_bytes = kMostBytes});
        if (reply.is_success()) return reply.text();
        if (tries > most_retries()) return std::nullopt;
        transfers().pause(backoff_seconds(tries));
      }
    } catch (const Error& error) {
      if (error.kind() == ErrorKind::cancelled) fail_interrupted(key);
      return std::nullopt;
    }
  }

  HttpReply send_for(const std::string& key, HttpRequest request) const override {
    if (key.empty()) return {.status = 404, .body = memory_bytes(name_of(), {})};
    return client_.call(key, {}, std::move(request), transfers());
  }

  /// Whoever may not list a bucket is denied a key that it lacks. Any other denial is of an object that may exist: one
  /// whose message names another permission, and any in a folder where the store tells what is absent.
  bool may_mean_absent(const std::string& key, const AwsError& denial, bool is_guess) const {
    const std::vector<std::string_view> named = Pattern(R"(\bs3:[A-Z]\w+)", fail_invalid).groups_in(denial.message);
    if (Pattern(R"(\bkms:|\bKMS\b|ciphertext)", fail_invalid).occurs_in(denial.message)) return false;
    if (is_guess) return true;
    if (!named.empty()) return named[0] == "s3:ListBucket";
    const std::lock_guard lock(mutex_);
    return !folders_with_404_.contains(Path(key).parent_path());
  }

  void check_absent(const std::string& key, const HttpReply& reply, bool is_guess) const override {
    const AwsError error = AwsError::in(reply);
    if (error.code == "AccessDenied" && may_mean_absent(key, error, is_guess))
      return record_denial(key, client_.answer_in(reply, false),
                           error.message.find("s3:ListBucket") != std::string::npos);
    if (reply.status != 404 || error.code == "NoSuchBucket") client_.check_done("read", key, reply);
    const std::lock_guard lock(mutex_);
    folders_with_404_.insert(Path(key).parent_path());
  }

  S3Client client_;
  S3Uploads uploads_{client_};
  mutable std::mutex mutex_;
  mutable std::set<Path> folders_with_404_;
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
