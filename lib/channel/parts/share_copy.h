#pragma once

#include "formats/io/output_file.h"
#include "formats/support/job.h"
#include "gpu/memory_space.h"
#include "lib/channel/parts/shares.h"

namespace pt2kit {

/// A rank's shares of one version in the host's memory, one after another. If a method that writes fails, the copy must
/// be dropped.
class ShareCopy {
 public:
  /// Allocates the memory, which `fill` or `load` must then write.
  explicit ShareCopy(const std::vector<Share>& shares);

  bool has_room_for(const std::vector<Share>& shares) const;
  const std::map<ShareKey, uint64_t>& offsets() const { return offsets_; }
  const ByteSource& bytes() const { return *bytes_; }
  Tensor values_of(const Share& share) const;

  /// Takes the shares' new values.
  void fill(const std::vector<Share>& shares, Job& job);
  /// Takes the values that a version has in the places of the shares.
  void load(const std::vector<Share>& shares, const Target& version, Job& job);
  /// Takes the shares' new values, and writes what changes as a packed delta. Returns the number of changed values.
  uint64_t advance(const std::vector<Share>& shares, const Target& target, const StoredTensors& tensors,
                   const OutputFile& delta, Job& job);

 private:
  using Reader = std::function<void(const Share&, Range indices, std::byte* out)>;
  void write_all(const std::vector<Share>& shares, Job& job, const Reader& read);

  std::map<ShareKey, uint64_t> offsets_;
  Allocation memory_;
  Bytes bytes_;
};

/// How far each weight's shares would move the copy. A quantized weight is measured by its decoded values.
std::map<std::string, PartDescription::Moved> measure_shares(const Plan& plan, const std::vector<Share>& shares,
                                                             const ShareCopy& copy, const Job& job);

}  // namespace pt2kit
