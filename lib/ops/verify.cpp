#include "pt2kit/verify.h"

#include "lib/describe/checks.h"
#include "lib/open/open_target.h"

namespace pt2kit {
namespace {

/// Once the zip is open, whatever is wrong inside it is an answer and not a failure to give one.
template <typename Check>
void as_finding(const Path& path, VerifyReport& report, const Check& check) {
  try {
    check();
  } catch (const Error& error) {
    if (error.kind() == ErrorKind::cancelled || error.kind() == ErrorKind::out_of_memory) throw;
    add_fault(report, path.string(), error.what(), kFetchAgain);
  }
}

}  // namespace

VerifyReport verify(const Path& path, const VerifyOptions& options, const Execution& execution) {
  return operate(execution, OnDamage::warn, [&](Operation& operation) {
    if (!options.device.empty()) parse_target_device(options.device);
    VerifyReport report;
    Container container = open_container(operation, path);
    check_container(container, report);
    std::vector<std::string> faults;
    std::unique_ptr<Archive> archive;
    as_finding(path, report, [&] {
      archive = std::make_unique<Archive>(read_archive(std::move(container), {operation.audit(), &faults}));
    });
    for (const std::string& fault : faults)
      add_fault(report, fault.substr(0, fault.find(": ")), fault.substr(fault.find(": ") + 2), kFetchAgain);
    if (archive) {
      const std::vector<size_t> models = archive->select_models(options.model);
      for (const size_t index : models)
        as_finding(path, report, [&] { check_model(*archive, archive->models[index], options, report); });
      list_code(*archive, models, options.strict, report);
      as_finding(path, report, [&] { find_non_finite(*archive, models, options.strict, operation.job(), report); });
    }
    as_finding(path, report,
               [&] { report_damage(operation.audit()->find_damage(operation.job()), archive.get(), report); });
    operation.inputs().check_unchanged();
    return report;
  });
}

}  // namespace pt2kit
