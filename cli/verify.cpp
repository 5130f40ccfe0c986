#include <map>

#include "cli/command.h"
#include "cli/output.h"

namespace pt2 {
namespace {

void print_findings(const std::filesystem::path& archive, const pt2kit::VerifyReport& report) {
  // One cause often shows in every tensor, so it is said once for all of them.
  std::vector<pt2kit::Finding> causes;
  std::map<std::pair<std::string, std::string>, size_t> known;
  uint64_t faults = 0;
  for (const pt2kit::Finding& finding : report.findings) {
    faults += finding.is_fault ? 1 : 0;
    const auto [cause, is_new] = known.emplace(std::pair(finding.problem, finding.remedy), causes.size());
    if (is_new) causes.push_back(finding);
    if (!is_new) causes[cause->second].subject += ", " + finding.subject;
  }
  for (const pt2kit::Finding& cause : causes)
    print_wrapped(cause.is_fault ? "fault      " : "warning    ",
                  fmt::format("{}: {}; {}", cause.subject, cause.problem, cause.remedy));
  std::map<std::string, bool> names;
  for (const pt2kit::PickleImport& item : report.imports) names.emplace(item.name, item.is_plain);
  std::vector<std::string> imports;
  for (const auto& [name, is_plain] : names) imports.push_back(is_plain ? name : name + " (!)");
  const auto print_list = [](std::string_view lead, const std::vector<std::string>& items, std::string_view none) {
    print_wrapped(lead, items.empty() ? std::string(none) : listed(items));
  };
  print_list("imports    ", imports, "none");
  print_list("libraries  ", report.libraries, "none");
  print_list("operators  ", report.custom_operators, "none outside ATen");
  say("{} {}: {} and {} in {}", pt2kit::shown_location(archive), report.passed() ? "passed" : "failed",
      counted(faults, "fault"), counted(report.findings.size() - faults, "warning"), bytes_text(report.bytes_checked));
}

class Verify final : public CommandFor<pt2kit::VerifyRequest> {
 public:
  void describe(Flags& flags) override {
    flags.describe("Check an archive or a checkpoint; exit 1 on a fault",
                   "pt2 verify model.pt2 --strict --device cuda");
  }

  bool writes_files() const override { return false; }

 private:
  void print() const override { print_findings(request.archive, request.report); }

  Status status() const override { return !request.report.passed() ? Status::no : Status::done; }
};

}  // namespace

template <>
std::unique_ptr<Command> make_command<pt2kit::VerifyRequest>() {
  return std::make_unique<Verify>();
}

}  // namespace pt2
