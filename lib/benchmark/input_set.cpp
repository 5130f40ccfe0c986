#include "lib/benchmark/input_set.h"

#include <algorithm>
#include "lib/open/delta_file.h"
#include "lib/open/open_target.h"
#include "lib/open/source.h"

namespace pt2kit {
namespace {

std::vector<Path> largest_first(const InputFiles& files) {
  std::vector<std::pair<uint64_t, Path>> sized;
  std::error_code ignored;
  for (const Path& path : files.paths()) {
    if (files.is_local(path)) sized.emplace_back(std::filesystem::file_size(path, ignored), path);
  }
  std::ranges::sort(sized, std::greater<>());
  std::vector<Path> paths;
  for (auto& [size, path] : sized) paths.push_back(std::move(path));
  return paths;
}

}  // namespace

InputSet open_inputs(Operation& operation, const Path& archive, const BenchmarkOptions& options) {
  if (options.forward) {
    open_archive_target(operation, locate(operation, archive), {});
  } else {
    open_target(operation, locate(operation, archive), {}, options.load.names.key);
  }
  for (const Path& path : options.load.weights)
    open_source(operation, locate(operation, path), {}, options.load.names.key);
  Operation deltas({}, OnDamage::ignore);
  for (const Path& path : options.deltas) open_delta(deltas, locate(deltas, path), options.delta.names.key);
  InputSet inputs{largest_first(operation.inputs()), largest_first(deltas.inputs())};
  for (const Path& path : inputs.deltas) operation.inputs().open(path);
  for (const Path& path :
       {options.load.inputs, options.load.names.map, options.delta.names.map,
        options.forward ? options.forward->expect_outputs : Path(), options.gate ? options.gate->baseline : Path()}) {
    if (is_present(path)) operation.inputs().open(path);
  }
  return inputs;
}

}  // namespace pt2kit
