#pragma once

#include "formats/pt2/archive.h"
#include "formats/torch/torch_file.h"

namespace pt2kit {

/// The state that the readers of each kind of weight share while they describe one archive.
class ArchiveBuilder {
 public:
  ArchiveBuilder(Archive& archive, const ReadOptions& options) : archive_(archive), options_(options) {}

  const Container& container() const { return archive_.container; }
  CrcAudit* audit() const { return options_.audit; }

  // The next functions add a storage. Each gives the same index for the same bytes.
  size_t storage_of_entry(size_t entry);
  size_t storage_of_part(size_t entry, uint64_t offset, const Bytes& bytes);
  size_t storage_of_nested(size_t entry, const TorchFile& torch, const PickledTensor& tensor);

  /// Adds a view after checking that the view fits its storage.
  void add_view(Weight& weight, StorageView view);
  /// Adds the parts of a torchao tensor instead of `whole`. Returns false, and adds nothing, for any other value.
  bool add_parts(Model& model, const Weight& whole, size_t entry, const TorchFile& torch, const PickleValue& value);
  /// Fails, or lists the fault and makes the weight opaque.
  void reject(Weight& weight, std::string_view fault);

 private:
  size_t add_storage(Storage storage);

  Archive& archive_;
  const ReadOptions& options_;
  std::map<std::tuple<size_t, uint64_t, uint64_t>, size_t> known_;
};

// Each of these readers adds to `model.weights`.
void read_raw_weights(ArchiveBuilder& builder, Model& model);
void read_legacy_weights(ArchiveBuilder& builder, Model& model);
void read_xl_weights(ArchiveBuilder& builder, std::vector<Model>& models);
void read_compiled_weights(ArchiveBuilder& builder, Model& model);

}  // namespace pt2kit
