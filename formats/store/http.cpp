#include "formats/store/http.h"

#include <algorithm>
#include <array>
#include <utility>
#include "formats/io/file.h"
#include "formats/store/curl.h"
#include "formats/store/network_settings.h"
#include "formats/store/url.h"
#include "formats/support/clock.h"
#include "formats/support/fail.h"
#include "formats/support/machine.h"
#include "formats/support/text.h"

namespace pt2kit {
namespace {

/// The pause that a reply asks for, by Retry-After or by the hub's `RateLimit: "api";r=0;t=55`.
int64_t seconds_asked_for(const HttpReply& reply) {
  const std::string limit = reply.status == 429 ? reply.header("ratelimit") : "";
  const int64_t now = reply.date_in("date").value_or(time_now() / 1000);
  int64_t seconds =
      parse_integer(reply.header("retry-after")).value_or(reply.date_in("retry-after").value_or(now) - now);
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
    if (!is_busy) return {};
    const std::string reason = request_.reason_in ? request_.reason_in(reply) : "";
    return fmt::format("the server answered {}{}{}", reply.status, reason.empty() ? "" : " ", reason);
  }

  HttpReply reply;

 private:
  template <typename Value>
  void set(CURLoption option, Value value) {
    if (const CURLcode code = curl().set(handle_.get(), option, value); code != CURLE_OK)
      fail_io("cannot reach {}: {}", request_.name, curl().describe(code));
  }

  [[noreturn]] void refuse_metadata() const {
    refuse("{} leads to an instance metadata address, which pt2kit does not contact", request_.name);
  }

  /// Behind a proxy, the address that a socket is opened to says nothing.
  void check_host(const std::string& url) const {
    if (!request_.is_to_local_agent && names_metadata_host(url)) refuse_metadata();
  }

  void set_request() {
    check_host(request_.url);
    set(CURLOPT_URL, request_.url.c_str());
    set(CURLOPT_PATH_AS_IS, 1L);
    set(CURLOPT_USERAGENT, "pt2kit");
    if (!request_.range.empty()) set(CURLOPT_RANGE, request_.range.c_str());
    if (request_.method != "GET") set(CURLOPT_CUSTOMREQUEST, request_.method.c_str());
    if (request_.method == "PUT" || request_.method == "POST") {
      set(CURLOPT_UPLOAD, 1L);
      set(CURLOPT_INFILESIZE_LARGE, static_cast<curl_off_t>(request_.body ? request_.body->size() : 0));
      set(CURLOPT_UPLOAD_BUFFERSIZE, 512L << 10);
    }
    std::vector<std::string> headers = request_.sign ? request_.sign(request_) : std::vector<std::string>();
    headers.insert(headers.end(), request_.headers.begin(), request_.headers.end());
    // Waiting for leave to send a body would cost a round trip, and the ranges of a compressed reply are not the
    // file's.
    headers.insert(headers.end(), {"Expect:", "Accept-Encoding: identity"});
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
    set(CURLOPT_FOLLOWLOCATION, request_.follows_redirects && !request_.is_to_local_agent ? 1L : 0L);
    set(CURLOPT_MAXREDIRS, 10L);
    if (request_.is_to_local_agent) set(CURLOPT_NOPROXY, "*");
    if (request_.is_optional) set(CURLOPT_TIMEOUT, 5L);
    const int64_t seconds = timeout_seconds();
    set(CURLOPT_CONNECTTIMEOUT, seconds);
    set(CURLOPT_LOW_SPEED_TIME, seconds * (request_.is_slow ? 60 : 1));
    set(CURLOPT_LOW_SPEED_LIMIT, 100L);
    set(CURLOPT_NOSIGNAL, 1L);
    set(CURLOPT_BUFFERSIZE, 512L << 10);
    if (const char* bundle = machine_certificates()) {
      set(CURLOPT_CAINFO, bundle);
      set(CURLOPT_CAPATH, nullptr);
    }
    for (const char* name : {"SSL_CERT_FILE", "CURL_CA_BUNDLE"}) {
      if (const auto bundle = environment(name)) set(CURLOPT_CAINFO, bundle->c_str());
    }
    if (!request_.certificates.empty()) set(CURLOPT_CAINFO, request_.certificates.c_str());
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
    for (const CURLoption option : {CURLOPT_HEADERDATA, CURLOPT_WRITEDATA, CURLOPT_READDATA, CURLOPT_SEEKDATA,
                                    CURLOPT_XFERINFODATA, CURLOPT_OPENSOCKETDATA})
      set(option, this);
    set(
        CURLOPT_READFUNCTION, +[](char* data, size_t, size_t size, void* self) -> size_t {
          const auto give = [&](Exchange& exchange) {
            size = exchange.give_body(std::as_writable_bytes(std::span(data, size)));
          };
          return in_callback(self, give) ? size : CURL_READFUNC_ABORT;
        });
    set(
        CURLOPT_SEEKFUNCTION, +[](void* self, curl_off_t offset, int) {
          static_cast<Exchange*>(self)->sent_ = static_cast<uint64_t>(offset);
          return CURL_SEEKFUNC_OK;
        });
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
            if (!exchange.request_.is_to_local_agent && is_metadata_address(to->addr)) exchange.refuse_metadata();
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

  size_t give_body(ByteSpan out) {
    const size_t size = request_.body ? std::min<uint64_t>(out.size(), request_.body->size() - sent_) : 0;
    if (size > 0) request_.body->read(sent_, out.first(size));
    sent_ += size;
    return size;
  }

  void begin_body() {
    const std::string coding = lower_case(reply.header("content-encoding"));
    if (reply.is_success() && is_word_of("gzip x-gzip br zstd deflate compress", coding))
      fail_io("the server sends {} compressed as {}, though it was asked not to; store the file uncompressed",
              request_.name, coding);
    is_direct_ = !request_.into.empty() && reply.status == 206 &&
                 reply.header("content-range").starts_with("bytes " + request_.range + "/");
  }

  void take_body(std::string_view data) {
    if (size_ == 0 && reply.bytes_into == 0) begin_body();
    if (!is_direct_) return keep_body(data);
    if (data.size() > request_.into.size() - reply.bytes_into)
      fail_io("the server of {} sent more than the range that it named", request_.name);
    std::memcpy(request_.into.data() + reply.bytes_into, data.data(), data.size());
    reply.bytes_into += data.size();
  }

  void keep_body(std::string_view data) {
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
  bool is_direct_ = false;
  uint64_t sent_ = 0;
  std::shared_ptr<CURL> handle_ = borrow_curl();  // The handle comes last, since it points at the other members.
};

}  // namespace

std::optional<int64_t> HttpReply::date_in(const std::string& name) const {
  const int64_t seconds = headers.contains(name) ? curl().parse_date(headers.at(name).c_str(), nullptr) : -1;
  return seconds < 0 ? std::nullopt : std::optional(seconds);
}

void check_redirect(const std::string& name, const std::string& from, const std::string& to) {
  if (from.starts_with("https:") && !to.starts_with("https:")) fail_io("{} redirects to a less safe protocol", name);
}

HttpReply send_request(const HttpRequest& request, const Transfers& transfers) {
  const int64_t retries = request.is_optional ? 0 : most_retries();
  for (int64_t tries = 1;; ++tries) {
    Exchange exchange(request, transfers);
    const std::string cause = exchange.run();
    exchange.reply.tries = tries;
    if (cause.empty()) return std::move(exchange.reply);
    if (tries > retries)
      fail_io("cannot reach {}: {} ({})", request.name, cause,
              tries == 1 ? "tried once" : fmt::format("tried {} times", tries));
    const int64_t asked = std::min<int64_t>(seconds_asked_for(exchange.reply), 310);
    transfers.pause(std::max(backoff_seconds(tries), static_cast<double>(asked)));
  }
}

}  // namespace pt2kit
