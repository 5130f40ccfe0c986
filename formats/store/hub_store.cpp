#include <set>
#include "formats/io/json.h"
#include "formats/store/remote_store.h"
#include "formats/store/url.h"
#include "formats/support/fail.h"
#include "formats/support/limits.h"
#include "formats/support/machine.h"
#include "formats/support/pattern.h"
#include "formats/support/text.h"

namespace pt2kit {
namespace {

bool is_hub_flag_set(const char* name) {
  return is_word_of("1 on yes true", lower_case(environment(name).value_or("0")));
}

std::string reason_in(const HttpReply& reply) {
  const std::string id = reply.header("x-request-id");
  return printable(reply.header("x-error-message") + (id.empty() ? "" : " (request " + id + ")"));
}

struct HubToken {
  std::string text;
  std::string source;  // The variable or the file that gave it.
};

/// Finds the token where huggingface_hub looks for it.
HubToken hub_token() {
  if (is_hub_flag_set("HF_HUB_DISABLE_IMPLICIT_TOKEN")) return {};
  for (const char* name : {"HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"}) {
    if (const auto token = environment(name)) return {std::string(trimmed(*token)), name};
  }
  const std::string home =
      environment("HF_HOME").value_or(environment("XDG_CACHE_HOME").value_or("~/.cache") + "/huggingface");
  const Path file = with_home(environment("HF_TOKEN_PATH").value_or(home + "/token"));
  if (!is_present(file)) return {};
  return {std::string(trimmed(open_bytes(file)->read_all(limits::kNameBytes))), file.string()};
}

/// One commit of a model's repository. The hub's API has a small quota, so only a listing uses it. The first file that
/// is read tells the commit.
class HubStore final : public RemoteStore {
 public:
  HubStore(std::string name, const std::string& repository, std::string revision,
           const std::shared_ptr<Transfers>& transfers)
      : RemoteStore(std::move(name), transfers, {.never_changes = true}),
        endpoint_(environment("HF_ENDPOINT").value_or("https://huggingface.co")),
        repository_(percent_encoded(repository, "/")),
        token_(hub_token()),
        revision_(std::move(revision)) {
    for (const char* variable : {"HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"}) {
      if (is_hub_flag_set(variable))
        fail_usage("{} is set, so {} is not fetched; name a local folder, such as 'hf download' prints", variable,
                   name_of());
    }
    while (endpoint_.ends_with('/')) endpoint_.pop_back();
    if (!is_url(endpoint_)) fail_usage("HF_ENDPOINT must begin with https:// or http://");
  }

  std::optional<std::vector<Item>> list(const std::string& folder) const override {
    const std::string prefix = folder.empty() ? "" : folder + "/";
    const std::lock_guard lock(commit_mutex_);
    if (!is_described_) describe();
    const std::set<std::string> paths = all_files_ ? *all_files_ : read_tree(folder);
    std::vector<Item> items;
    for (auto path = paths.lower_bound(prefix); path != paths.end() && path->starts_with(prefix); ++path) {
      const size_t slash = path->find('/', prefix.size());
      std::string name = path->substr(prefix.size(), slash == std::string::npos ? slash : slash + 1 - prefix.size());
      if (items.empty() || items.back().name != name) items.push_back({std::move(name)});
    }
    return items;
  }

 private:
  HttpReply send(HttpRequest request) const {
    if (!token_.text.empty()) request.headers.push_back("Authorization: Bearer " + token_.text);
    request.reason_in = &reason_in;
    return send_request(request, transfers());
  }

  bool is_on_hub(const std::string& url) const { return Url::parse(url).origin() == Url::parse(endpoint_).origin(); }

  std::string api_url(std::string_view call) const {
    return fmt::format("{}/api/models/{}/{}/{}", endpoint_, repository_, call, percent_encoded(revision_));
  }

  /// Finds the commit and its files. The hub may cut a long list of files short, so such a list is not kept.
  void describe() const {
    constexpr size_t kLongestWholeList = 1000;
    const HttpReply reply = send({.name = name_of(), .url = api_url("revision")});
    if (!reply.is_success()) fail_reply({}, reply);
    const Json info = read_json(*reply.body);
    reading_json(name_of(), [&] {
      revision_ = to_text(info.at("sha"));
      std::set<std::string> files;
      for (const Json& file : member_or_null(info, "siblings")) files.insert(to_text(file.at("rfilename")));
      if (!files.empty() && files.size() < kLongestWholeList) all_files_ = std::move(files);
    });
    is_described_ = is_commit_ = true;
  }

  /// The paths directly in a folder. That of a folder ends in a slash.
  std::set<std::string> read_tree(const std::string& folder) const {
    constexpr size_t kMostPages = 10'000;
    const Pattern next_page(R"(<([^>]*)>\s*;\s*rel="?next)", fail_invalid);
    std::set<std::string> paths;
    std::set<std::string> pages;
    for (std::string url = key_below(api_url("tree"), percent_encoded(folder));;) {
      if (!pages.insert(url).second || pages.size() > kMostPages || paths.size() > limits::kEntries || !is_on_hub(url))
        fail_io("the listing of {} does not end, or leaves the hub", name_of(folder));
      const HttpReply reply = send({.name = name_of(folder), .url = url});
      if (reply.status == 404 && pages.size() == 1) return {};
      if (!reply.is_success()) fail_reply(folder, reply);
      const Json page = read_json(*reply.body);
      reading_json(name_of(folder), [&] {
        for (const Json& item : to_array(page))
          paths.insert(to_text(item.at("path")) + (item.at("type") == "file" ? "" : "/"));
      });
      const std::string links = reply.header("link");
      const std::vector<std::string_view> next = next_page.groups_in(links);
      if (next.empty()) return paths;
      url = next[1];
    }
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
    if (reply.is_redirect() && !request.range.empty())
      reply = resolve(key, {.name = request.name, .most_bytes = request.most_bytes});
    if (!reply.is_redirect()) return reply;
    check_redirect(request.name, endpoint_, reply.url);
    lock.lock();
    request.url = storage_urls_[key] = reply.url;
    lock.unlock();
    return send_request(request, transfers());
  }

  /// Asks the hub for a file. One thread asks at a time until the commit is known.
  HttpReply resolve(const std::string& key, const HttpRequest& request) const {
    std::unique_lock lock(commit_mutex_);
    if (key.empty() || (all_files_ && !all_files_->contains(key)))
      return {.status = 404, .body = memory_bytes(key, {})};
    if (std::string commit; !is_commit_) {
      HttpReply reply = ask_for(key, revision_, request, commit);
      if (!commit.empty()) revision_ = commit;
      is_commit_ = !commit.empty();
      if (is_commit_ || reply.status >= 400) return reply;
      describe();
    }
    std::string commit = revision_;
    lock.unlock();
    return ask_for(key, std::string(commit), request, commit);
  }

  /// Follows the redirects that stay on the hub, which the token goes with. `commit` gets the commit that a reply
  /// names.
  HttpReply ask_for(const std::string& key, const std::string& revision, HttpRequest request,
                    std::string& commit) const {
    request.url = fmt::format("{}/{}/resolve/{}/{}", endpoint_, repository_, percent_encoded(revision),
                              percent_encoded(key, "/"));
    request.follows_redirects = false;
    for (int hops = 0; hops < 10; ++hops) {
      HttpReply reply = send(request);
      if (commit.empty()) commit = reply.header("x-repo-commit");
      if (!reply.is_redirect() || !is_on_hub(reply.url)) return reply;
      request.url = reply.url;
    }
    fail_io("the hub redirects {} without end", request.name);
  }

  void check_absent(const std::string& key, const HttpReply& reply, bool /*is_guess*/) const override {
    const std::string code = reply.header("x-error-code");
    if (reply.status != 404 || (!code.empty() && code != "EntryNotFound")) fail_reply(key, reply);
  }

  [[noreturn]] void fail_reply(const std::string& key, const HttpReply& reply) const {
    const std::string code = reply.header("x-error-code");
    const std::string name = name_of(reply.status == 401 || reply.status == 404 || code == "GatedRepo" ? "" : key);
    const std::string_view advice = token_.text.empty() ? "set HF_TOKEN" : "your token may not reach it";
    if (reply.status == 401 && !token_.text.empty() &&
        reply.header("x-error-message").starts_with("Invalid credentials"))
      fail_io("the hub rejects the token in {}, which may have expired; renew it, or remove it to read a public model",
              token_.source);
    if (code == "GatedRepo") fail_io("{} is gated: accept its terms on the hub; {}", name, advice);
    if (code == "RevisionNotFound") fail_not_found("{}: the repository has no such revision", name);
    if (reply.status == 401 || reply.status == 404)
      fail_not_found("{} is not on the hub. If it is private, {}", name, advice);
    fail_io("cannot read {}: the hub answered {} {}", name, reply.status, reason_in(reply));
  }

  std::string endpoint_;
  std::string repository_;
  HubToken token_;
  mutable std::mutex commit_mutex_;  // This mutex guards the next four members.
  mutable std::string revision_;
  mutable bool is_commit_ = false;
  mutable bool is_described_ = false;
  mutable std::optional<std::set<std::string>> all_files_;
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
