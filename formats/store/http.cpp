#include "formats/store/http.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <random>
#include <utility>
#include "formats/io/file.h"
#include "formats/store/curl.h"
#include "formats/store/url.h"
#include "formats/support/fail.h"
#include "formats/support/machine.h"
#include "formats/support/text.h"

namespace pt2kit {
namespace {

int64_t whole_setting(const char* name, int64_t usual, int64_t least) {
  const auto text = environment(name);
  const auto value = text ? parse_integer(*text) : usual;
  if (!value || *value < least || *value > 1'000'000)
    fail_usage("{} must be a whole number from {} to 1000000", name, least);
  return *value;
}

/// The pause that a reply asks for, by Retry-After or by the hub's `RateLimit: "api";r=0;t=55`.
int64_t seconds_asked_for(const HttpReply& reply) {
  const std::string limit = reply.status == 429 ? reply.header("ratelimit") : "";
  int64_t seconds = parse_integer(reply.header("retry-after")).value_or(0);
  for (const std::string_view part : split(limit, ';')) {
    if (trimmed(part).starts_with("t="))
      seconds = std::max(seconds, std::min<int64_t>(parse_integer(trimmed(part).substr(2)).value_or(0), 3600) + 1);
  }
  return seconds;
}

/// One attempt at a request.
class Exchange {
 public:
  Exchange(const HttpRequest& request, const Transfers& transfers) : request_(request), transfers_(transfers) {}

  /// Returns the reason for a failure that another attempt may avoid, and otherwise "".
  std::string run() {
    set_request();
    set_guards();
    set_callbacks();
    const CURLcode code = curl().perform(handle_.get());
    if (failure_) std::rethrow_exception(failure_);
    if (code != CURLE_OK) return explain(code);
    const char* url = nullptr;
    curl().get(handle_.get(), CURLINFO_REDIRECT_URL, &url);
    if (url == nullptr) curl().get(handle_.get(), CURLINFO_EFFECTIVE_URL, &url);
    reply.url = url;
    reply.body = spool_ ? file_bytes(std::move(*spool_), request_.name) : memory_bytes(request_.name, std::move(body_));
    const bool is_busy = reply.status == 408 || reply.status == 429 || (reply.status >= 500 && reply.status != 501) ||
                         (request_.is_passing_failure != nullptr && request_.is_passing_failure(reply));
    return is_busy ? fmt::format("the server answered {}", reply.status) : "";
  }

  HttpReply reply;

 private:
  template <typename Value>
  void set(CURLoption option, Value value) {
    if (const CURLcode code = curl().set(handle_.get(), option, value); code != CURLE_OK)
      fail_io("cannot reach {}: {}", request_.name, curl().describe(code));
  }

  [[noreturn]] void refuse_metadata() const {
    refuse("{} leads to an instance metadata address, which pt2kit never contacts", request_.name);
  }

  /// Behind a proxy, the address that a socket is opened to says nothing.
  void check_host(const std::string& url) const {
    if (names_metadata_host(url)) refuse_metadata();
  }

  void set_request() {
    check_host(request_.url);
    set(CURLOPT_URL, request_.url.c_str());
    set(CURLOPT_PATH_AS_IS, 1L);
    set(CURLOPT_USERAGENT, "pt2kit");
    if (!request_.range.empty()) set(CURLOPT_RANGE, request_.range.c_str());
    if (request_.method != "GET") set(CURLOPT_CUSTOMREQUEST, request_.method.c_str());
    if (request_.method == "PUT" || request_.method == "POST") {
      set(CURLOPT_POSTFIELDSIZE_LARGE, static_cast<curl_off_t>(request_.body.size()));
      set(CURLOPT_POSTFIELDS, request_.body.empty() ? "" : request_.body.data());
    }
    std::vector<std::string> headers = request_.sign ? request_.sign(request_) : std::vector<std::string>();
    headers.insert(headers.end(), request_.headers.begin(), request_.headers.end());
    for (const std::string& header : headers) {
      if (header.find_first_of("\r\n") != std::string::npos)
        fail_usage("a token or a key for {} holds a line break", request_.name);
      curl_slist* longer = curl().append(headers_.get(), header.c_str());
      if (longer == nullptr) throw std::bad_alloc();
      if (!headers_) headers_.reset(longer);
    }
    set(CURLOPT_HTTPHEADER, headers_.get());
  }

  // libcurl verifies TLS, and keeps credentials from another host, unless it is told not to.
  void set_guards() {
    const int64_t protocols = CURLPROTO_HTTPS | (request_.url.starts_with("https:") ? 0 : CURLPROTO_HTTP);
    set(CURLOPT_PROTOCOLS, protocols);
    set(CURLOPT_REDIR_PROTOCOLS, protocols);
    set(CURLOPT_FOLLOWLOCATION, request_.follows_redirects ? 1L : 0L);
    set(CURLOPT_MAXREDIRS, 10L);
    const int64_t seconds = whole_setting("PT2KIT_TIMEOUT", 30, 1);
    set(CURLOPT_CONNECTTIMEOUT, seconds);
    set(CURLOPT_LOW_SPEED_TIME, seconds * (request_.is_slow ? 60 : 1));
    set(CURLOPT_LOW_SPEED_LIMIT, 100L);
    set(CURLOPT_NOSIGNAL, 1L);
    set(CURLOPT_BUFFERSIZE, 512L << 10);
    if (const char* bundle = machine_certificates()) {
      set(CURLOPT_CAINFO, bundle);
      set(CURLOPT_CAPATH, nullptr);
    }
    for (const char* name : {"SSL_CERT_FILE", "CURL_CA_BUNDLE", request_.certificates_variable}) {
      if (const auto bundle = environment(name)) set(CURLOPT_CAINFO, bundle->c_str());
    }
  }

  /// Runs `work` inside a callback. No exception may pass through libcurl, so an exception is kept for later, and the
  /// result is then false.
  template <typename Work>
  static bool in_callback(void* self, const Work& work) {
    auto& exchange = *static_cast<Exchange*>(self);
    try {
      work(exchange);
    } catch (const std::exception&) {
      exchange.failure_ = std::current_exception();
    }
    return !exchange.failure_;
  }

  void set_callbacks() {
    set(CURLOPT_ERRORBUFFER, detail_.data());
    set(CURLOPT_NOPROGRESS, 0L);
    for (const CURLoption option :
         {CURLOPT_HEADERDATA, CURLOPT_WRITEDATA, CURLOPT_XFERINFODATA, CURLOPT_OPENSOCKETDATA})
      set(option, this);
    set(
        CURLOPT_HEADERFUNCTION, +[](char* data, size_t, size_t size, void* self) {
          return in_callback(self, [&](Exchange& exchange) { exchange.take_header({data, size}); }) ? size : 0;
        });
    set(
        CURLOPT_WRITEFUNCTION, +[](char* data, size_t, size_t size, void* self) {
          return in_callback(self, [&](Exchange& exchange) { exchange.take_body({data, size}); }) ? size : 0;
        });
    set(
        CURLOPT_XFERINFOFUNCTION, +[](void* self, curl_off_t, curl_off_t, curl_off_t, curl_off_t) {
          return in_callback(self, [](const Exchange& exchange) { exchange.transfers_.check_cancelled(); }) ? 0 : 1;
        });
    set(
        CURLOPT_OPENSOCKETFUNCTION, +[](void* self, curlsocktype, curl_sockaddr* to) {
          const bool is_allowed = in_callback(self, [&](const Exchange& exchange) {
            if (is_metadata_address(to->addr)) exchange.refuse_metadata();
          });
          return is_allowed ? socket(to->family, to->socktype | SOCK_CLOEXEC, to->protocol) : CURL_SOCKET_BAD;
        });
  }

  void take_header(std::string_view line) {
    if (line.starts_with("HTTP/")) {
      reply.headers.clear();
      curl().get(handle_.get(), CURLINFO_RESPONSE_CODE, &reply.status);
    }
    const size_t colon = line.find(':');
    if (colon == std::string_view::npos) return;
    if (reply.headers.size() > 1000) fail_io("the reply for {} has too many headers", request_.name);
    reply.headers[lower_case(line.substr(0, colon))] = trimmed(line.substr(colon + 1));
    if (reply.status / 100 == 3) check_host(reply.header("location"));
  }

  void take_body(std::string_view data) {
    constexpr uint64_t kLargestInMemory = uint64_t{8} << 20;
    const uint64_t limit = reply.is_success() ? request_.most_bytes : kLargestInMemory;
    if (data.size() > limit - size_)
      fail_damaged("{} is longer than the {} bytes that it should have at most", request_.name, limit);
    if (!spool_ && size_ + data.size() > kLargestInMemory) {
      spool_ = scratch_file();
      spool_->write(0, as_bytes(std::exchange(body_, {})));
    }
    if (size_ == 0)
      body_.reserve(
          std::min(static_cast<uint64_t>(parse_integer(reply.header("content-length")).value_or(0)), kLargestInMemory));
    if (spool_) {
      spool_->write(size_, as_bytes(data));
    } else {
      body_ += data;
    }
    size_ += data.size();
  }

  std::string explain(CURLcode code) const {
    if (code == CURLE_OUT_OF_MEMORY) throw std::bad_alloc();
    if (code == CURLE_URL_MALFORMAT) fail_usage("{} is not a valid URL", request_.name);
    if (code == CURLE_UNSUPPORTED_PROTOCOL)
      fail_io("{} redirects to a less safe protocol, or its server does not speak HTTP", request_.name);
    const std::string cause = printable(detail_[0] != '\0' ? detail_.data() : curl().describe(code));
    constexpr std::array kPassing = {CURLE_COULDNT_RESOLVE_PROXY,
                                     CURLE_COULDNT_RESOLVE_HOST,
                                     CURLE_COULDNT_CONNECT,
                                     CURLE_OPERATION_TIMEDOUT,
                                     CURLE_PARTIAL_FILE,
                                     CURLE_GOT_NOTHING,
                                     CURLE_SEND_ERROR,
                                     CURLE_RECV_ERROR,
                                     CURLE_SSL_CONNECT_ERROR,
                                     CURLE_HTTP2,
                                     CURLE_HTTP2_STREAM,
                                     CURLE_WEIRD_SERVER_REPLY};
    if (std::ranges::count(kPassing, code) == 0) fail_io("cannot reach {}: {}", request_.name, cause);
    return cause;
  }

  const HttpRequest& request_;
  const Transfers& transfers_;
  std::unique_ptr<curl_slist, decltype(Curl::free_list)> headers_{nullptr, curl().free_list};
  std::array<char, CURL_ERROR_SIZE> detail_{};
  std::exception_ptr failure_;
  std::string body_;
  std::optional<File> spool_;  // A large body goes to this file instead of memory.
  uint64_t size_ = 0;
  std::shared_ptr<CURL> handle_ = borrow_curl();  // The handle comes last, since it points at the other members.
};

}  // namespace

HttpReply send_request(const HttpRequest& request, const Transfers& transfers) {
  const int64_t retries = whole_setting("PT2KIT_RETRIES", 6, 0);
  for (int64_t tries = 1;; ++tries) {
    Exchange exchange(request, transfers);
    const std::string cause = exchange.run();
    if (cause.empty()) return std::move(exchange.reply);
    if (tries > retries)
      fail_io("cannot reach {}: {} ({})", request.name, cause,
              tries == 1 ? "tried once" : fmt::format("tried {} times", tries));
    // The pause is partly random, so that the replicas of a busy store do not all come back at once.
    std::random_device random;
    const double backoff =
        std::min(0.2 * std::exp2(tries - 1), 20.0) * std::uniform_real_distribution(0.5, 1.0)(random);
    const int64_t asked = std::min<int64_t>(seconds_asked_for(exchange.reply), 310);
    transfers.pause(std::max(backoff, static_cast<double>(asked)));
  }
}

}  // namespace pt2kit
