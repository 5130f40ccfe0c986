#pragma once

#include "lib/open/model_files.h"
#include "lib/plan/plan.h"
#include "pt2kit/channel.h"

namespace pt2kit {

/// The files of a folder that a channel takes, by name. The folder need hold no weights.
std::map<std::string, Bytes> files_to_publish(Operation& operation, const Path& folder,
                                              const std::vector<std::string>& include);

/// Plans the files that a delta's planner leaves out: the card, the licence and the included files of the folder
/// `source`, and all the files of `source_files` and `--files`. Any of these may be empty. Refuses changes that need a
/// snapshot.
void plan_published_files(Operation& operation, Plan& plan, const Path& source, const Path& source_files,
                          const PublishOptions& options);

}  // namespace pt2kit
