#pragma once

// The options that replace the deprecated ones are newer than the libcurl of some supported systems.
#define CURL_DISABLE_DEPRECATION
#include <curl/curl.h>

#include <memory>

namespace pt2kit {

/// The functions of libcurl. The library is loaded on first use, since loading it and its many dependencies takes
/// longer than a local `inspect` takes to run.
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
  decltype(&curl_getdate) parse_date;
  decltype(&curl_free) free_text;
};

const Curl& curl();

/// The path of this machine's certificates. It is null for the system's libcurl, which knows the path. A libcurl that
/// pt2kit carries knows only the paths of the machine that built it.
const char* machine_certificates();

/// A handle with no options set. It is lent from a pool of the process, so that its connections are used again.
std::shared_ptr<CURL> borrow_curl();

}  // namespace pt2kit
