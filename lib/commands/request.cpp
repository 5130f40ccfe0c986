#include "lib/commands/request.h"

#include "formats/support/fail.h"
#include "lib/commands/requests.h"

namespace pt2kit {

std::unique_ptr<Request> make_request(std::string_view command) {
  if (command == "inspect") return std::make_unique<InspectRequest>();
  if (command == "verify") return std::make_unique<VerifyRequest>();
  if (command == "materialize") return std::make_unique<MaterializeRequest>();
  if (command == "externalize") return std::make_unique<ExternalizeRequest>();
  if (command == "extract") return std::make_unique<ExtractRequest>();
  if (command == "diff") return std::make_unique<DiffRequest>();
  if (command == "make-delta") return std::make_unique<MakeDeltaRequest>();
  if (command == "apply-delta") return std::make_unique<ApplyDeltaRequest>();
  if (command == "benchmark") return std::make_unique<BenchmarkRequest>();
  if (command == "run") return std::make_unique<RunRequest>();
  if (command == "publish") return std::make_unique<PublishRequest>();
  if (command == "pull") return std::make_unique<PullRequest>();
  if (command == "prune") return std::make_unique<PruneRequest>();
  fail_usage("there is no command '{}'", printable(command));
}

}  // namespace pt2kit
