#include "formats/channel/assembled_file.h"

#include <algorithm>

#include "formats/channel/record.h"
#include "formats/io/buffer.h"

namespace pt2kit {
namespace {

class AssembledBytes final : public ByteSource {
 public:
  /// A box of one tensor, or the header.
  struct Run {
    Box box;
    Bytes part;
    uint64_t offset;
  };

  /// `starts` has the offset of each of `tensors`, and then the size of the file.
  AssembledBytes(std::string name, std::vector<uint64_t> starts, std::vector<std::vector<Run>> tensors)
      : ByteSource(std::move(name), starts.back()), starts_(std::move(starts)), tensors_(std::move(tensors)) {}

 private:
  void read_within(uint64_t offset, ByteSpan out) const override {
    auto index = static_cast<size_t>(std::ranges::upper_bound(starts_, offset) - starts_.begin()) - 1;
    for (; !out.empty(); ++index) {
      const uint64_t size = std::min<uint64_t>(out.size(), starts_[index + 1] - offset);
      const Range positions{static_cast<int64_t>(offset - starts_[index]), static_cast<int64_t>(size)};
      for (const Run& run : tensors_[index]) read_run(run, positions, out);
      offset += size;
      out = out.subspan(size);
    }
  }

  static void read_run(const Run& run, Range positions, ByteSpan out) {
    const Range indices = run.box.indices_in(positions);
    if (indices.count == 0) return;
    const uint64_t offset = run.offset + static_cast<uint64_t>(indices.first);
    const auto size = static_cast<size_t>(indices.count);
    if (const Range span = run.box.positions_of(indices); span.count == indices.count)
      return run.part->read(offset, out.subspan(static_cast<size_t>(span.first - positions.first), size));
    const Buffer own(size);
    run.part->read(offset, own.span());
    run.box.scatter(positions, 1, own.data(), out.data());
  }

  std::vector<uint64_t> starts_;
  std::vector<std::vector<Run>> tensors_;
};

}  // namespace

AssembledTensor AssembledTensor::in_bytes(uint64_t element_bytes, Shape shape, std::vector<Slice> slices) {
  const auto widen = [&](Shape& sizes, int64_t of_scalar) {
    if (sizes.empty()) sizes = {of_scalar};
    sizes.back() *= static_cast<int64_t>(element_bytes);
  };
  widen(shape, 1);
  for (Slice& slice : slices) {
    widen(slice.region.origin, 0);
    widen(slice.region.shape, 1);
  }
  return {std::move(shape), std::move(slices)};
}

AssembledTensor AssembledTensor::read(const Json& json, const std::vector<uint64_t>& part_sizes) {
  AssembledTensor tensor{to_integers(json.at("shape"))};
  std::vector<Region> regions;
  for (const Json& item : to_array(json.at("slices"))) {
    const Slice& slice =
        tensor.slices.emplace_back(Slice{count_at(item, "part"),
                                         count_at(item, "offset"),
                                         {to_integers(item.at("origin")), to_integers(item.at("shape"))}});
    const auto size = static_cast<uint64_t>(regions.emplace_back(slice.region).count());
    if (size == 0 || slice.part >= part_sizes.size() || slice.offset + size > part_sizes[slice.part])
      fail_damaged("a slice is empty, or lies outside its part");
  }
  const std::optional<std::vector<Region>> rest = uncovered_regions(tensor.shape, regions);
  if (!rest || !rest->empty()) fail_damaged("the slices of a tensor do not cover it exactly once");
  return tensor;
}

Json AssembledTensor::json() const {
  Json list = Json::array();
  for (const auto& [part, offset, region] : slices)
    list.push_back({{"part", part}, {"offset", offset}, {"origin", region.origin}, {"shape", region.shape}});
  return {{"shape", shape}, {"slices", std::move(list)}};
}

Bytes assembled_bytes(Bytes header, const std::vector<AssembledTensor>& tensors, const std::vector<Bytes>& parts) {
  std::string name = header->name();
  std::vector<uint64_t> starts{0, header->size()};
  const auto header_size = static_cast<int64_t>(header->size());
  std::vector<std::vector<AssembledBytes::Run>> runs{{{Box(header_size, {0, header_size}), std::move(header), 0}}};
  for (const AssembledTensor& tensor : tensors) {
    starts.push_back(checked_add(starts.back(), tensor.size()));
    runs.emplace_back();
    for (const auto& [part, offset, region] : tensor.slices)
      runs.back().push_back({region.box_in(tensor.shape), parts[part], offset});
  }
  return std::make_shared<AssembledBytes>(std::move(name), std::move(starts), std::move(runs));
}

}  // namespace pt2kit
