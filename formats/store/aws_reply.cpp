#include "formats/store/aws_reply.h"

#include "formats/store/url.h"
#include "formats/support/pattern.h"
#include "formats/support/text.h"

namespace pt2kit {

pugi::xml_document xml_of(const HttpReply& reply) {
  pugi::xml_document document;
  const std::string text = reply.text();
  document.load_buffer(text.data(), text.size(), pugi::parse_default | pugi::parse_ws_pcdata_single);
  return document;
}

AwsError AwsError::in(const HttpReply& reply) {
  const pugi::xml_document document = xml_of(reply);
  const pugi::xml_node wrapper = document.child("ErrorResponse");
  const pugi::xml_node error = wrapper ? wrapper.child("Error") : document.child("Error");
  AwsError found{error.child_value("Code"), error.child_value("Message"),
                 (wrapper ? wrapper : error).child_value("RequestId")};
  if (found.request_id.empty()) found.request_id = reply.header("x-amz-request-id");
  return found;
}

std::string AwsError::reason(const std::vector<std::string>& secrets) const {
  constexpr size_t kMostLetters = 600;
  constexpr size_t kShortestSecret = 4;  // Anything shorter is a stand-in, and would match inside words.
  std::string words = message.empty() ? code : code + ": " + message;
  for (const std::string& secret : secrets) {
    if (secret.size() < kShortestSecret) continue;
    for (const std::string& form : {secret, percent_encoded(secret)}) {
      for (size_t at = 0; (at = words.find(form, at)) != std::string::npos; at += 3)
        words.replace(at, form.size(), "***");
    }
  }
  std::ranges::replace(words, '\n', ' ');
  words = printable(trimmed(words).substr(0, kMostLetters));
  while (words.ends_with('.')) words.pop_back();
  return Pattern("(Signature=|Security-Token=)[^ &,]+", fail_invalid).replace(words, "$1***");
}

std::string AwsError::text(const std::vector<std::string>& secrets) const {
  return reason(secrets) +
         (request_id.empty() ? "" : fmt::format(" (request {})", printable(request_id.substr(0, 100))));
}

}  // namespace pt2kit
