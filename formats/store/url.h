#pragma once

#include <sys/socket.h>
#include <string>
#include <string_view>

namespace pt2kit {

/// Escapes all but letters, digits, "-._~" and what is in `kept`.
std::string percent_encoded(std::string_view text, std::string_view kept = {});
std::string percent_decoded(std::string_view text);

/// "https://host:port" of a URL, without any user and password.
std::string origin_of(std::string_view url);

/// Whether an address is one at which clouds hand out a machine's credentials.
bool is_metadata_address(const sockaddr& address);

/// The same for the host of a URL, as far as can be told without looking a name up.
bool names_metadata_host(std::string_view url);

}  // namespace pt2kit
