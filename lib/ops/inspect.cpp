#include "pt2kit/inspect.h"

#include "formats/pt2/notes.h"
#include "lib/describe/listing.h"
#include "lib/open/open_target.h"

namespace pt2kit {

InspectReport inspect(const Path& path, const InspectOptions& options, const Execution& execution) {
  return operate(execution, options.stats ? OnDamage::warn : OnDamage::ignore, [&](Operation& operation) {
    std::optional<Archive> archive = open_if_archive(operation, path);
    if (archive) check_folder_digest(archive->container, archive->notes, operation.job());
    InspectReport report = archive ? list_archive(*archive, options, operation.job())
                                   : list_delta(open_delta(operation, path, options.key), options, operation.job());
    if (report.kind == "checkpoint" && is_present(VersionFile::path_beside(lead_of(operation, path)))) {
      Checkpoint checkpoint = describe_checkpoint(operation, path, options.key);
      operation.take_warnings();  // The listing has them.
      read_version(operation, checkpoint, Scrutiny::unstamped_files);
      report.version = checkpoint.notes.version;
      report.modified = checkpoint.notes.is_modified;
    }
    operation.finish(report.warnings);
    return report;
  });
}

}  // namespace pt2kit
