#include <set>
#include "formats/io/json.h"
#include "formats/store/remote_store.h"
#include "formats/store/url.h"
#include "formats/support/fail.h"
#include "formats/support/limits.h"
#include "formats/support/machine.h"
#include "formats/support/text.h"

namespace pt2kit {
namespace {

/// Finds the token where huggingface_hub looks for it.
std::string hub_token() {
  for (const char* name : {"HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"}) {
    if (const auto token = environment(name)) return std::string(trimmed(*token));
  }
  const std::string home =
      environment("HF_HOME").value_or(environment("XDG_CACHE_HOME").value_or("~/.cache") + "/huggingface");
  const Path file = with_home(environment("HF_TOKEN_PATH").value_or(home + "/token"));
  return is_present(file) ? std::string(trimmed(open_bytes(file)->read_all(limits::kNameBytes))) : "";
}

/// One commit of a model's repository.
class HubStore final : public RemoteStore {
 public:
  HubStore(std::string name, const std::string& repository, const std::string& revision,
           const std::shared_ptr<Transfers>& transfers)
      : RemoteStore(std::move(name), transfers),
        endpoint_(environment("HF_ENDPOINT").value_or("https://huggingface.co")),
        token_(hub_token()) {
    while (endpoint_.ends_with('/')) endpoint_.pop_back();
    if (!is_url(endpoint_)) fail_usage("HF_ENDPOINT must begin with https:// or http://");
    const std::string path = percent_encoded(repository, "/");
    const HttpReply reply =
        send({.name = name_of(),
              .url = fmt::format("{}/api/models/{}/revision/{}", endpoint_, path, percent_encoded(revision))});
    if (!reply.is_success()) fail_reply({}, reply);
    const Json info = read_json(*reply.body);
    reading_json(name_of(), [&] {
      files_url_ = fmt::format("{}/{}/resolve/{}/", endpoint_, path, percent_encoded(to_text(info.at("sha"))));
      for (const Json& file : to_array(info.at("siblings"))) files_.insert(to_text(file.at("rfilename")));
    });
  }

  Bytes open(const std::string& key, uint64_t most_bytes) const override {
    return files_.contains(key) ? RemoteStore::open(key, most_bytes) : nullptr;
  }

  std::optional<std::string> read(const std::string& key, uint64_t most_bytes) const override {
    return Store::read(key, most_bytes);  // NOLINT(bugprone-parent-virtual-call)
  }

  std::optional<std::vector<Item>> list(const std::string& folder) const override {
    const std::string prefix = folder.empty() ? "" : folder + "/";
    std::vector<Item> items;
    for (auto file = files_.lower_bound(prefix); file != files_.end() && file->starts_with(prefix); ++file) {
      const size_t slash = file->find('/', prefix.size());
      std::string name = file->substr(prefix.size(), slash == std::string::npos ? slash : slash + 1 - prefix.size());
      if (items.empty() || items.back().name != name) items.push_back({std::move(name)});
    }
    return items;
  }

 private:
  HttpReply send(HttpRequest request) const {
    if (!token_.empty()) request.headers.push_back("Authorization: Bearer " + token_);
    return send_request(request, transfers());
  }

  /// The hub limits how often it is asked, and the storage that it redirects to does not.
  HttpReply send_for(const std::string& key, HttpRequest request) const override {
    std::unique_lock lock(mutex_);
    request.url = storage_urls_[key];
    lock.unlock();
    if (HttpReply reply = request.url.empty() ? HttpReply() : send_request(request, transfers()); reply.is_success())
      return reply;
    HttpReply reply = resolve(key, request);
    // A URL that was signed for a range may serve no other.
    if (is_redirect(reply)) reply = resolve(key, {.name = request.name, .most_bytes = request.most_bytes});
    if (!is_redirect(reply)) return reply;
    if (!reply.url.starts_with("https:") && endpoint_.starts_with("https:"))
      fail_io("{} redirects to a less safe protocol", request.name);
    lock.lock();
    request.url = storage_urls_[key] = reply.url;
    lock.unlock();
    return send_request(request, transfers());
  }

  static bool is_redirect(const HttpReply& reply) {
    return reply.status / 100 == 3 && reply.headers.contains("location");
  }

  /// Follows the redirects that stay on the hub, which the token goes with.
  HttpReply resolve(const std::string& key, HttpRequest request) const {
    request.url = files_url_ + percent_encoded(key, "/");
    request.follows_redirects = false;
    for (int hops = 0; hops < 10; ++hops) {
      HttpReply reply = send(request);
      if (!is_redirect(reply) || Url::parse(reply.url).origin() != Url::parse(endpoint_).origin()) return reply;
      request.url = reply.url;
    }
    fail_io("the hub redirects {} without end", request.name);
  }

  // Only the files that the commit lists are asked for.
  void check_absent(const std::string& key, const HttpReply& reply) const override { fail_reply(key, reply); }

  [[noreturn]] void fail_reply(const std::string& key, const HttpReply& reply) const {
    const std::string code = reply.header("x-error-code");
    const std::string name = name_of(key);
    const std::string_view advice = token_.empty() ? "set HF_TOKEN" : "your token may not reach it";
    if (code == "GatedRepo") fail_io("{} is gated: accept its terms on the hub; {}", name, advice);
    if (code == "RevisionNotFound") fail_not_found("{}: the repository has no such revision", name);
    if (reply.status == 401 || reply.status == 404)
      fail_not_found("{} is not on the hub. If it is private, {}", name, advice);
    fail_io("cannot read {}: the hub answered {} {}", name, reply.status, printable(reply.header("x-error-message")));
  }

  std::string endpoint_;
  std::string token_;
  std::string files_url_;
  std::set<std::string> files_;
  mutable std::mutex mutex_;
  mutable std::map<std::string, std::string> storage_urls_;
};

}  // namespace

StoreAddress address_on_hub(const std::string& url, const std::shared_ptr<Transfers>& transfers) {
  for (const std::string_view kind : {"hf://datasets/", "hf://spaces/", "hf://buckets/"}) {
    if (url.starts_with(kind)) fail_usage("{} is no model, and only models are read from the hub", url);
  }
  const size_t owner = url.starts_with("hf://models/") ? 12 : 5;
  const size_t slash = url.find('/', owner);
  size_t end = slash == std::string::npos ? slash : std::min(url.find('/', slash + 1), url.size());
  if (slash == std::string::npos || slash == owner || end == slash + 1)
    fail_usage("{} is not of the form hf://OWNER/NAME[@REVISION][/PATH]", url);
  const size_t at = std::min(url.find('@', slash), end);
  // A slash in any other revision is written %2F.
  for (const std::string_view special : {"@refs/pr/", "@refs/convert/"}) {
    if (url.substr(at).starts_with(special)) end = std::min(url.find('/', at + special.size()), url.size());
  }
  const std::string revision = at < end ? percent_decoded(url.substr(at + 1, end - at - 1)) : "main";
  std::string key = url.substr(std::min(end + 1, url.size()));
  while (key.ends_with('/')) key.pop_back();
  return {std::make_shared<HubStore>(url.substr(0, end), url.substr(owner, at - owner), revision, transfers), key};
}

}  // namespace pt2kit
