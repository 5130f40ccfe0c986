#pragma once

// The files that a packed delta carries beside its weights. man/pt2-formats.5.md is their specification.

#include "formats/checkpoint/safetensors.h"
#include "formats/support/job.h"

namespace pt2kit {

/// The change of one file in a model's folder.
struct FileChange {
  std::string name;  // The file's name below the folder.
  Bytes before;      // Either side is null if the file is absent there.
  Bytes after;
};

/// One side of a file, as a tensor of the packed delta.
struct FileSection {
  std::string name;
  Bytes content;
};

bool is_file_section(const std::string& name);
std::vector<FileSection> sections_for(const std::vector<FileChange>& files, const Job& job);
/// The files of a packed delta. Fails if one is damaged.
std::vector<FileChange> read_carried_files(const TensorSet& set, const Job& job);

}  // namespace pt2kit
