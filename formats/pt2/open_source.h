#pragma once

#include "formats/pt2/archive.h"

namespace pt2kit {

struct SourceOptions {
  CrcAudit* audit = nullptr;
  /// The keys, joined by dots, of the state dict inside a `torch.save` file. Needed only if it holds several.
  std::string key = {};
};

/// Describes whatever holds named tensors: safetensors, a `torch.save` file, a sharded checkpoint or an archive.
/// Content decides, not the extension.
TensorSet open_source(const Path& path, const SourceOptions& options);

/// The archive at `path`, or nothing if that is something else.
std::optional<Archive> open_if_archive(const Path& path, CrcAudit* audit);
std::optional<Archive> open_if_archive(const Bytes& file, CrcAudit* audit);

/// The weights of all models, or of one. A name that several hold is written "MODEL:NAME".
TensorSet tensors_of(const Archive& archive, const std::string& model_name = {});

}  // namespace pt2kit
