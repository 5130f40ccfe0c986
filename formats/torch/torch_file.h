#pragma once

#include <map>

#include "formats/tensor/tensor.h"
#include "formats/torch/pickled_tensor.h"
#include "formats/zip/zip_reader.h"

namespace pt2kit {

/// A `torch.save` file. Its pickle is read as data, and its storages stay on disk.
struct TorchFile {
  Bytes file;
  Pickle pickle;
  std::map<std::string, Entry> storages;  // The storages, by key.
  std::vector<Entry> other_entries;       // Named below the top folder; the pickle is not among them.

  const Entry& storage_of(const PickledTensor& tensor) const;
  /// The values of a tensor that has data and is not opaque.
  Tensor values_of(const PickledTensor& tensor) const;
};

/// Whether a file begins as `torch.save` wrote them before PyTorch 1.6.
bool is_torch_stream(std::string_view start);

/// Reads a `torch.save` file of either generation.
TorchFile read_torch_file(const Bytes& file, CrcAudit* audit = nullptr);
TorchFile read_torch_file(const ZipIndex& zip);

/// The file as a zip, with those storages that the pickle still uses.
std::string write_torch_file(const TorchFile& torch);

}  // namespace pt2kit
