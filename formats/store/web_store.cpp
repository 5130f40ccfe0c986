#include "formats/store/remote_store.h"
#include "formats/store/url.h"
#include "formats/support/fail.h"

namespace pt2kit {
namespace {

/// The folder around a URL, on a server with no listings. The URL's query goes with every request.
class WebStore final : public RemoteStore {
 public:
  WebStore(std::string folder, std::string leaf, std::string query, const std::shared_ptr<Transfers>& transfers)
      : RemoteStore(shown_location(folder), transfers, {}),
        folder_(std::move(folder)),
        leaf_(std::move(leaf)),
        query_(std::move(query)) {}

  std::optional<std::vector<Item>> list(const std::string& /*folder*/) const override { return std::nullopt; }

 private:
  // The user's own spelling is kept, since a signature may cover it.
  HttpReply send_for(const std::string& key, HttpRequest request) const override {
    const bool is_below_leaf = key == leaf_ || key.starts_with(leaf_ + "/");
    const size_t kept = is_below_leaf ? leaf_.size() : 0;
    request.url = folder_ + "/" + key.substr(0, kept) + percent_encoded(key.substr(kept), "/") + query_;
    return send_request(request, transfers());
  }

  // A bucket that may not be listed answers 403 for a key that it lacks.
  void check_absent(const std::string& key, const HttpReply& reply, bool /*is_guess*/) const override {
    if (reply.status == 403) record_denial(key, "the server answered 403 Forbidden");
    if (reply.status == 403 || reply.status == 404 || reply.status == 410) return;
    fail_io("cannot read {}: the server answered {}{}", name_of(key), reply.status,
            reply.status == 401 ? ", so it wants a user and a password, or other ones" : "");
  }

  std::string folder_;
  std::string leaf_;
  std::string query_;
};

}  // namespace

StoreAddress address_on_web(const std::string& url, const std::shared_ptr<Transfers>& transfers) {
  const Url parts = Url::parse(url);
  // As a browser does, this escapes only what a URL cannot hold.
  std::string rest = percent_encoded(parts.path, "/%:@!$&'()*+,;=");
  while (rest.ends_with('/')) rest.pop_back();
  const size_t slash = rest.empty() ? 0 : rest.rfind('/');
  const std::string leaf = rest.empty() ? "" : rest.substr(slash + 1);
  return {std::make_shared<WebStore>(parts.with_path(rest.substr(0, slash)), leaf, parts.query, transfers), leaf};
}

}  // namespace pt2kit
