#pragma once

#include <pugixml.hpp>
#include "formats/store/http.h"

namespace pt2kit {

pugi::xml_document xml_of(const HttpReply& reply);

/// The parts of an error from S3 or STS.
struct AwsError {
  std::string code;
  std::string message;
  std::string request_id;

  static AwsError in(const HttpReply& reply);
  /// The code and the message, with no signature and none of `secrets`, since an error may repeat the request.
  std::string reason(const std::vector<std::string>& secrets) const;
  /// The reason, and the id that the service's support asks for.
  std::string text(const std::vector<std::string>& secrets) const;
};

}  // namespace pt2kit
