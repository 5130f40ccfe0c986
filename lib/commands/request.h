#pragma once

#include <memory>
#include "formats/support/json_value.h"
#include "lib/options/option_set.h"

namespace pt2kit {

/// One run of a command: its options, the call to the library, and its report as JSON. The command line and the C
/// interface both go through it, so that they take the same words and give the same document.
class Request {
 public:
  Request() = default;
  Request(const Request&) = delete;
  Request& operator=(const Request&) = delete;
  virtual ~Request() = default;

  virtual void declare(OptionSet& set) = 0;
  virtual void run(const Execution& execution) = 0;
  /// The report as JSON. Call it after `run`.
  virtual Json json() const = 0;
};

/// Makes the request of a command. Fails for an unknown command.
std::unique_ptr<Request> make_request(std::string_view command);

}  // namespace pt2kit
