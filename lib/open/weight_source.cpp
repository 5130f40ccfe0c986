#include "lib/open/weight_source.h"

#include "formats/packed/packed_delta.h"
#include "formats/pt2/open_source.h"
#include "formats/support/fail.h"
#include "lib/open/archive_access.h"

namespace pt2kit {

WeightSource open_weight_source(const Path& path, const std::string& model, const std::string& key, CrcAudit* audit,
                                const Job& job) {
  WeightSource source{open_if_archive_to_read(path, audit, job), {}};
  source.set = source.archive ? tensors_of(*source.archive, model) : open_source(path, {audit, key});
  if (is_packed_delta(source.set))
    fail_usage("{} is a packed delta, which holds no weights by itself; 'pt2 inspect' explains it", path.string());
  return source;
}

}  // namespace pt2kit
