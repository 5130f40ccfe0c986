#include "formats/store/curl.h"

#include <dlfcn.h>
#include <unistd.h>
#include <algorithm>
#include <array>
#include "formats/store/network_settings.h"
#include "formats/support/fail.h"
#include "formats/support/process_wide.h"

namespace pt2kit {
namespace {

#ifdef PT2KIT_CARRIES_CURL
constexpr bool kCarriesCurl = true;
#else
constexpr bool kCarriesCurl = false;
#endif

Curl load_curl() {
  void* library = dlopen(kCarriesCurl ? "libpt2kit_curl.so" : "libcurl.so.4", RTLD_NOW);
  if (library == nullptr) fail_io("reading a URL needs libcurl: {}", dlerror());  // NOLINT(concurrency-mt-unsafe)
  const auto find = [&]<typename Call>(Call& call, const char* name) {
    call = reinterpret_cast<Call>(dlsym(library, name));
  };
  Curl calls{};
  find(calls.init, "curl_easy_init");
  find(calls.cleanup, "curl_easy_cleanup");
  find(calls.reset, "curl_easy_reset");
  find(calls.set, "curl_easy_setopt");
  find(calls.perform, "curl_easy_perform");
  find(calls.get, "curl_easy_getinfo");
  find(calls.describe, "curl_easy_strerror");
  find(calls.append, "curl_slist_append");
  find(calls.free_list, "curl_slist_free_all");
  find(calls.new_url, "curl_url");
  find(calls.set_url, "curl_url_set");
  find(calls.get_url, "curl_url_get");
  find(calls.free_url, "curl_url_cleanup");
  find(calls.parse_date, "curl_getdate");
  find(calls.free_text, "curl_free");
  decltype(&curl_global_init) start = nullptr;
  find(start, "curl_global_init");
  if (const CURLcode code = start(CURL_GLOBAL_DEFAULT); code != CURLE_OK)
    fail_io("cannot start libcurl: {}", calls.describe(code));
  return calls;
}

// The child of a fork drops these handles unclosed, since closing a connection would send data on it.
struct HandlePool {
  std::array<CURL*, kMostConnections> idle{};
  size_t count = 0;
};

void give_back(CURL* handle) {
  curl().reset(handle);
  with_process_wide<HandlePool>([&](HandlePool& pool) {
    if (pool.count == pool.idle.size()) return curl().cleanup(handle);
    pool.idle[pool.count++] = handle;
  });
}

}  // namespace

const Curl& curl() {
  static const Curl kCalls = load_curl();
  return kCalls;
}

const char* machine_certificates() {
  if (!kCarriesCurl) return nullptr;
  // The paths at which Debian, Red Hat, SUSE and others keep their certificates.
  constexpr std::array kBundles = {"/etc/ssl/certs/ca-certificates.crt", "/etc/pki/tls/certs/ca-bundle.crt",
                                   "/etc/ssl/ca-bundle.pem", "/etc/ssl/cert.pem"};
  const auto* const found = std::ranges::find_if(kBundles, [](const char* path) { return access(path, R_OK) == 0; });
  return found != kBundles.end() ? *found : kBundles.front();
}

std::shared_ptr<CURL> borrow_curl() {
  CURL* handle = with_process_wide<HandlePool>(
      [](HandlePool& pool) { return pool.count > 0 ? pool.idle[--pool.count] : nullptr; });
  if (handle == nullptr) handle = curl().init();
  if (handle == nullptr) throw std::bad_alloc();
  return {handle, &give_back};
}

}  // namespace pt2kit
