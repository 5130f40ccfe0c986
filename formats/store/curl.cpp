#include "formats/store/curl.h"

#include <dlfcn.h>
#include <unistd.h>
#include <algorithm>
#include <array>
#include <mutex>
#include "formats/support/after_fork.h"
#include "formats/support/fail.h"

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
  find(calls.free_text, "curl_free");
  decltype(&curl_global_init) start = nullptr;
  find(start, "curl_global_init");
  if (const CURLcode code = start(CURL_GLOBAL_DEFAULT); code != CURLE_OK)
    fail_io("cannot start libcurl: {}", calls.describe(code));
  return calls;
}

struct HandlePool {
  std::mutex mutex;
  std::array<CURL*, 16> idle{};
  size_t count = 0;
  // The connections belong to the parent, and even closing them would send data on them.
  AfterFork after_fork{[this] {
    std::construct_at(&mutex);
    count = 0;
  }};
};

// The pool is never destroyed, since a request may end during exit.
HandlePool& handle_pool() {
  static auto* const pool = new HandlePool;
  return *pool;
}

void give_back(CURL* handle) {
  curl().reset(handle);
  HandlePool& pool = handle_pool();
  const std::lock_guard lock(pool.mutex);
  if (pool.count == pool.idle.size()) return curl().cleanup(handle);
  pool.idle[pool.count++] = handle;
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
  HandlePool& pool = handle_pool();
  std::unique_lock lock(pool.mutex);
  CURL* handle = pool.count > 0 ? pool.idle[--pool.count] : nullptr;
  lock.unlock();
  if (handle == nullptr) handle = curl().init();
  if (handle == nullptr) throw std::bad_alloc();
  return {handle, &give_back};
}

}  // namespace pt2kit
