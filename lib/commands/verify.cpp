#include "lib/commands/report_json.h"
#include "lib/commands/requests.h"

namespace pt2kit {

void VerifyRequest::declare(OptionSet& set) {
  set.text("TARGET", "", archive, "An archive, a checkpoint or a channel", OptionSet::Times::required);
  set.flag("--strict", options.strict, "Fail if a pickle imports more than plain tensors need");
  set.flag("--allow-nan", options.allow_nan, "Only warn of NaNs and infinities");
  set.text("--device", "DEV", options.device, "Check that the archive suits this device");
  set.flag("--host", options.host, "Check that this machine can run its compiled code");
  set.model(options.model);
  set.key(options.key);
}

void VerifyRequest::run(const Execution& execution) { report = verify(archive, options, execution); }

Json VerifyRequest::json() const {
  Json findings = Json::array();
  for (const Finding& finding : report.findings) {
    findings.push_back({{"severity", finding.is_fault ? "fault" : "warning"},
                        {"subject", finding.subject},
                        {"problem", finding.problem},
                        {"remedy", finding.remedy}});
  }
  Json imports = Json::array();
  for (const PickleImport& item : report.imports)
    imports.push_back({{"entry", item.entry}, {"name", item.name}, {"plain", item.is_plain}});
  return {{"passed", report.passed()},       {"bytes_checked", report.bytes_checked},
          {"findings", std::move(findings)}, {"imports", std::move(imports)},
          {"libraries", report.libraries},   {"custom_operators", report.custom_operators}};
}

}  // namespace pt2kit
