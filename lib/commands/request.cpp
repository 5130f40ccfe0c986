#include "lib/commands/request.h"

#include "formats/support/fail.h"
#include "lib/commands/requests.h"

namespace pt2kit {

std::unique_ptr<Request> make_request(std::string_view command) {
  std::unique_ptr<Request> request;
  for_each_command([&]<typename Kind>() {
    if (command == Kind::kName) request = std::make_unique<Kind>();
  });
  if (!request) fail_usage("there is no command '{}'", printable(command));
  return request;
}

}  // namespace pt2kit
