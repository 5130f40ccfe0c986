#include "pt2kit/inspect.h"

#include "formats/pt2/provenance.h"
#include "lib/describe/channel_info.h"
#include "lib/describe/listing.h"
#include "lib/open/location.h"
#include "lib/open/open_target.h"
#include "lib/page/pages.h"

namespace pt2kit {

InspectReport inspect(const Path& path, const InspectOptions& options, const Execution& execution) {
  return operate(execution, options.stats ? OnDamage::warn : OnDamage::ignore, [&](Operation& operation) {
    Location& location = locate(operation, path, options.stats ? Needs::values : Needs::names);
    std::optional<Archive> archive = open_if_archive(operation, location);
    if (archive && !location.tree) check_folder_digest(archive->container, archive->provenance, operation.job());
    InspectReport report = archive ? list_archive(*archive, options, operation.job())
                                   : list_delta(open_delta(operation, location, options.key), options, operation.job());
    if (const std::shared_ptr<Channel>& channel = location.named.channel) {
      report.version = location.entry.version;
      if (!location.named.version) {
        report.versions = list_versions(*channel);
        report.tag_history = list_tag_moves(*channel);
      }
    } else if (report.kind == "checkpoint" &&
               operation.inputs().is_present(VersionFile::path_beside(lead_of(operation, location)))) {
      Checkpoint checkpoint = describe_checkpoint(operation, location, options.key);
      operation.take_warnings();  // The listing has these warnings already.
                                  // A remote file has no stamp, and is not fetched for this.
      read_version(operation, checkpoint, location.tree ? Scrutiny::sizes : Scrutiny::unstamped_files);
      report.version = checkpoint.provenance.version;
      report.modified = checkpoint.provenance.is_modified;
    }
    if (!options.html.empty()) operation.create(options.html).write(0, as_bytes(inspect_page(path, report)));
    operation.finish(report.warnings);
    return report;
  });
}

}  // namespace pt2kit
