#pragma once

#include <unordered_map>

#include "formats/io/input_files.h"
#include "formats/zip/zip_reader.h"

namespace pt2kit {

// Names that PyTorch fixes, below the top folder.
constexpr std::string_view kModelsFolder = "models/";
constexpr std::string_view kWeightsFolder = "data/weights/";
constexpr std::string_view kConstantsFolder = "data/constants/";
constexpr std::string_view kSampleInputsFolder = "data/sample_inputs/";
constexpr std::string_view kCompiledFolder = "data/aotinductor/";
constexpr std::string_view kXlFolder = "xl_model_weights/";
constexpr std::string_view kFlatGraphEntry = "serialized_exported_program.json";

/// The files of an archive, whether it is zipped or a folder.
struct Container {
  std::string name;
  std::string top;                   // The top folder to write; empty for the layout of PyTorch 2.7 and earlier.
  std::vector<Entry> entries;        // Named below the top folder.
  std::vector<std::string> dropped;  // The entries outside the top folder, and litter that PyTorch would trip over.

  std::optional<ZipIndex> zip;  // The zip's index, with no entries of its own. A folder has none.
  std::string zip_prefix;       // What stands before each entry's name in the zip.
  uint64_t zip_entry_count = 0;

  std::optional<size_t> find(const std::string& entry_name) const;
  const Entry& require(const std::string& entry_name) const;

  std::unordered_map<std::string, size_t> index;
};

bool is_archive_zip(const ZipIndex& zip);
/// Whether a folder is an archive's top folder, or holds one.
bool is_archive_folder(const Path& folder, const InputFiles& files);

Container open_archive_folder(const Path& folder, InputFiles& files);
Container open_container(const Bytes& file, CrcAudit* audit);
Container container_of(ZipIndex zip);

}  // namespace pt2kit
