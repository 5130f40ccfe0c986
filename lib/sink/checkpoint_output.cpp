#include "lib/sink/checkpoint_output.h"

#include "formats/io/json.h"
#include "formats/support/text.h"
#include "lib/sink/safetensors_output.h"

namespace pt2kit {
namespace {

Path index_beside(const Path& path) { return parent_folder(path) / (path.stem().string() + ".safetensors.index.json"); }

/// Readers of a folder differ on which counts when it has both a single file and an index.
void refuse_other_form(const Path& other) {
  if (is_present(other))
    refuse("{} is there already, and would be read instead of the new weights; remove it, or choose another output",
           other.string());
}

std::vector<std::span<const OutputTensor>> split_by_size(std::span<const OutputTensor> tensors, uint64_t max_bytes) {
  std::vector<std::span<const OutputTensor>> groups;
  while (!tensors.empty()) {
    size_t count = 1;
    for (uint64_t size = tensors[0].byte_count();
         count < tensors.size() && (size += tensors[count].byte_count()) <= max_bytes;)
      ++count;
    groups.push_back(tensors.first(count));
    tensors = tensors.subspan(count);
  }
  return groups;
}

void warn_of_stale_shards(const Path& path, size_t count, ChangeReport& report) {
  uint64_t stale = 0;
  std::error_code error;
  for (std::filesystem::directory_iterator item(parent_folder(path), error), end; !error && item != end;
       item.increment(error)) {
    const std::string name = item->path().filename();
    if (name.starts_with(path.stem().string()) &&
        matches_any({"-[0-9]*-of-[0-9]*.safetensors"}, name.substr(path.stem().string().size())) &&
        !name.ends_with(fmt::format("{:05}.safetensors", count)))
      ++stale;
  }
  if (stale > 0)
    report.warnings.push_back(fmt::format("{} also holds {} of an earlier run, which the new index does not name",
                                          parent_folder(path).string(), counted(stale, "shard")));
}

/// The index is created last, so that it never names a file that is not there yet.
void write_indexed(Operation& operation, const Path& path, uint64_t max_bytes, Extraction& extraction) {
  constexpr size_t kMostOpenFiles = 200;  // A process may often have only 1,024 open files.
  const auto groups = split_by_size(extraction.tensors, max_bytes);
  Json weight_map = Json::object();
  uint64_t total = 0;
  for (size_t i = 0; i < groups.size(); ++i) {
    const std::string name = fmt::format("{}-{:05}-of-{:05}.safetensors", path.stem().string(), i + 1, groups.size());
    for (const OutputTensor& tensor : groups[i]) {
      add_member(weight_map, tensor.name, name);
      total += tensor.byte_count();
    }
    OutputFile& file = operation.create(parent_folder(path) / name);
    extraction.report.bytes_written += write_safetensors(file, groups[i], extraction.metadata, operation.job());
    if (i >= kMostOpenFiles) file.set_aside();
  }
  const Json index{{"metadata", {{"total_size", total}}}, {"weight_map", std::move(weight_map)}};
  const std::string text = index.dump(2, ' ', false, Json::error_handler_t::replace) + "\n";
  operation.create(index_beside(path)).write(0, as_bytes(text));
  extraction.report.bytes_written += text.size();
  warn_of_stale_shards(path, groups.size(), extraction.report);
}

}  // namespace

Path checkpoint_path(const Path& output, const Shard& shard) {
  if (is_folder(output)) {
    if (shard.count != 0) {
      for (const char* name : {"model.safetensors", "model.safetensors.index.json"}) refuse_other_form(output / name);
    }
    return output / (shard.count == 0 ? "model.safetensors"
                                      : fmt::format("shard-{:05}-model-00001-of-00001.safetensors", shard.rank + 1));
  }
  return output;
}

void write_checkpoint(Operation& operation, const Path& path, uint64_t max_shard_bytes, Extraction& extraction) {
  refuse_other_form(max_shard_bytes == 0 ? index_beside(path) : path);
  if (max_shard_bytes != 0) return write_indexed(operation, path, max_shard_bytes, extraction);
  extraction.report.bytes_written =
      write_safetensors(operation.create(path), extraction.tensors, extraction.metadata, operation.job());
}

}  // namespace pt2kit
