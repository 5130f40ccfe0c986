#pragma once

// The options that replace the deprecated ones are newer than the libcurl of some supported systems.
#define CURL_DISABLE_DEPRECATION
#include <curl/curl.h>

#include <memory>

namespace pt2kit {

/// The calls of libcurl. It is loaded on first use, since with its many libraries it takes longer to load than a local
/// `inspect` takes to run.
struct Curl {
  decltype(&curl_easy_init) init;
  decltype(&curl_easy_cleanup) cleanup;
  decltype(&curl_easy_reset) reset;
  decltype(&curl_easy_setopt) set;
  decltype(&curl_easy_perform) perform;
  decltype(&curl_easy_getinfo) get;
  decltype(&curl_easy_strerror) describe;
  decltype(&curl_slist_append) append;
  decltype(&curl_slist_free_all) free_list;
  decltype(&curl_url) new_url;
  decltype(&curl_url_set) set_url;
  decltype(&curl_url_get) get_url;
  decltype(&curl_url_cleanup) free_url;
  decltype(&curl_free) free_text;
};

const Curl& curl();

/// Null for the system's libcurl, which knows where they are. One that we carry knows only the machine that built it.
const char* machine_certificates();

/// A handle with no options set. It is lent from a pool of the process, so that its connections are used again.
std::shared_ptr<CURL> borrow_curl();

}  // namespace pt2kit
