#include "formats/checkpoint/safetensors.h"

#include <algorithm>
#include <unordered_map>

#include "formats/io/json.h"
#include "formats/support/limits.h"

namespace pt2kit {
namespace {

constexpr std::string_view kMetadataKey = "__metadata__";

struct DataSpan {
  uint64_t begin, end;
  size_t tensor;
  auto operator<=>(const DataSpan&) const = default;
};

NamedTensor read_item(const std::string& name, const Json& record, const Bytes& file, uint64_t data_start,
                      DataSpan& span) {
  const Shape offsets = to_integers(record.at("data_offsets"));
  if (offsets.size() != 2 || offsets[0] < 0 || offsets[1] < offsets[0])
    fail_invalid("data_offsets {} are not a range", shape_text(offsets));
  span.begin = static_cast<uint64_t>(offsets[0]);
  span.end = static_cast<uint64_t>(offsets[1]);
  if (span.end > file->size() - data_start) {
    fail_damaged("the file is cut off: the data should end at byte {}, but the file has {}", data_start + span.end,
                 file->size());
  }
  Shape shape = to_integers(record.at("shape"));
  const std::string& dtype_name = to_text(record.at("dtype"));
  const std::optional<DType> dtype = find_dtype(&DTypeInfo::safetensors_name, dtype_name);
  // The shape of F4 counts values, where PyTorch counts pairs. So PyTorch has no form for rows of an odd length.
  const bool has_pairs = dtype == DType::float4_e2m1fn_x2;
  const bool has_odd_rows = has_pairs && (shape.empty() || shape.back() % 2 != 0);
  if (has_pairs && !has_odd_rows) shape.back() /= 2;
  const Layout layout = Layout::row_major(shape);
  if (!dtype || has_odd_rows) {
    return {.name = name,
            .tensor = {DType::uint8, layout.shape, {}},
            .unreadable = fmt::format("of dtype {}, which this pt2kit does not know", dtype_name),
            .raw = {slice(file, data_start + span.begin, span.end - span.begin)},
            .unknown_dtype = dtype_name};
  }
  const uint64_t needed = static_cast<uint64_t>(layout.count()) * size_of(*dtype);
  if (needed != span.end - span.begin) {
    fail_invalid("{} {} needs {} bytes, but its data_offsets span {}", name_of(*dtype), shape_text(layout.shape),
                 needed, span.end - span.begin);
  }
  return {name, Tensor::view(*dtype, slice(file, data_start + span.begin, needed), layout)};
}

/// The header's length, followed by the header, which is padded so that the data is aligned.
std::string framed_header(const Json& header, uint64_t min_bytes) {
  std::string text = dump_json(header);
  text.resize(round_up<uint64_t>(std::max(text.size() + sizeof(uint64_t), min_bytes), 8) - sizeof(uint64_t), ' ');
  if (text.size() > limits::kSafetensorsHeaderBytes) fail_invalid("too many tensors for one safetensors header");
  std::string out;
  append<uint64_t>(out, text.size());
  return out + text;
}

}  // namespace

bool looks_like_safetensors(std::string_view start) {
  return start.size() > sizeof(uint64_t) && start[sizeof(uint64_t)] == '{' &&
         start.substr(0, 8).find('\0') != std::string_view::npos;
}

HeaderMark header_mark(std::string_view start) {
  const bool is_marked = start.size() > kHeaderMarkOffset && start.substr(4, 4) == std::string_view("\0\0\0\0", 4) &&
                         (start[kHeaderMarkOffset] == 'J' || start[kHeaderMarkOffset] == 'K');
  return is_marked ? static_cast<HeaderMark>(start[kHeaderMarkOffset]) : HeaderMark::whole;
}

std::string header_without(const ByteSource& file, const std::vector<std::string>& keys) {
  const auto size = load<uint64_t>(file.read_string(0, sizeof(uint64_t)).data());
  Json header = parse_json(file.read_string(sizeof(uint64_t), size), file.name());
  if (!member_or_null(header, kMetadataKey).is_object()) return {};
  size_t erased = 0;
  for (const std::string& key : keys) erased += header[std::string(kMetadataKey)].erase(key);
  std::string text = erased == 0 ? "" : dump_json(header);
  if (text.size() > size) refuse("{}: its header has no room to drop its version", file.name());
  if (erased > 0) text.resize(size, ' ');
  return text;
}

TensorSet read_safetensors(const Bytes& file, std::vector<uint64_t>* offsets) {
  const auto header_bytes = load<uint64_t>(file->read_string(0, sizeof(uint64_t)).data());
  if (header_bytes > limits::kSafetensorsHeaderBytes) {
    fail_invalid("{}: the safetensors header claims {} bytes, past the limit of {}", file->name(), header_bytes,
                 limits::kSafetensorsHeaderBytes);
  }
  const Json header = parse_json(file->read_string(sizeof(uint64_t), header_bytes), file->name());
  const uint64_t data_start = sizeof(uint64_t) + header_bytes;
  TensorSet set{.name = file->name(), .tensors = {}, .safetensors_files = {file}};
  reading_json(file->name(), [&] {
    check_tensor_count(to_object(header).size() - header.count(std::string(kMetadataKey)));
    std::vector<DataSpan> spans;
    for (const auto& member : to_object(header)) {
      if (member.first == kMetadataKey) {
        if (member.second.is_null()) continue;
        for (const auto& [key, value] : to_object(member.second)) set.metadata[key] = to_text(value);
        continue;
      }
      DataSpan& span = spans.emplace_back(DataSpan{0, 0, set.tensors.size()});
      set.tensors.push_back(reading_json(
          printable(member.first), [&] { return read_item(member.first, member.second, file, data_start, span); }));
      if (offsets != nullptr) offsets->push_back(data_start + span.begin);
    }
    std::ranges::sort(spans);
    uint64_t covered = 0;
    for (const DataSpan& span : spans) {
      if (span.begin != covered) {
        fail_damaged("{}: its data {} the tensor before it", printable(set.tensors[span.tensor].name),
                     span.begin < covered ? "overlaps" : "leaves a gap after");
      }
      covered = span.end;
    }
    if (covered != file->size() - data_start)
      fail_damaged("{} bytes follow the last tensor", file->size() - data_start - covered);
  });
  return set;
}

void add_tied_names(TensorSet& set) {
  std::unordered_map<std::string, size_t> stored;
  for (size_t i = 0; i < set.tensors.size(); ++i) stored.emplace(set.tensors[i].name, i);
  for (const auto& [dropped, kept] : set.metadata) {
    const auto found = stored.find(kept);
    if (found == stored.end() || stored.contains(dropped)) continue;
    NamedTensor alias = set.tensors[found->second];
    alias.name = dropped;
    alias.implied = true;
    set.tensors.push_back(std::move(alias));
  }
}

std::string safetensors_header(const std::vector<SafetensorsItem>& items,
                               const std::map<std::string, std::string>& metadata, uint64_t min_bytes) {
  Json header = Json::object();
  header.get_ref<Json::object_t&>().reserve(items.size() + 1);
  Json metadata_json = Json::object();
  for (const auto& [key, value] : metadata) add_member(metadata_json, key, value);
  add_member(header, std::string(kMetadataKey), std::move(metadata_json));
  uint64_t offset = 0;
  for (const SafetensorsItem& item : items) {
    const std::string_view dtype = info(item.dtype).safetensors_name;
    if (dtype.empty()) refuse("{} is {}, which safetensors cannot hold", printable(item.name), name_of(item.dtype));
    if (item.name == kMetadataKey) refuse("safetensors cannot hold a tensor named {}", kMetadataKey);
    const uint64_t end = checked_add(offset, static_cast<uint64_t>(element_count(item.shape)) * size_of(item.dtype));
    Shape shape = item.shape;
    if (item.dtype == DType::float4_e2m1fn_x2) {
      if (shape.empty()) refuse("{} is one pair of four bits, which safetensors cannot hold", printable(item.name));
      shape.back() *= 2;
    }
    add_member(header, item.name, {{"dtype", dtype}, {"shape", shape}, {"data_offsets", {offset, end}}});
    offset = end;
  }
  return framed_header(header, min_bytes);
}

std::vector<Bytes> safetensors_without(const Bytes& file, const std::set<uint64_t>& offsets) {
  const auto header_bytes = load<uint64_t>(file->read_string(0, sizeof(uint64_t)).data());
  const uint64_t data_start = sizeof(uint64_t) + header_bytes;
  Json old_header = parse_json(file->read_string(sizeof(uint64_t), header_bytes), file->name());
  Json header = Json::object();
  std::multimap<Shape, std::pair<std::string, Json>> by_offsets;
  for (auto& [name, record] : old_header.get_ref<Json::object_t&>()) {
    if (name == kMetadataKey) {
      add_member(header, name, record);
    } else {
      by_offsets.emplace(to_integers(record.at("data_offsets")), std::pair(name, record));
    }
  }
  std::vector<Bytes> parts(1);
  uint64_t end = 0;
  for (auto& [bounds, member] : by_offsets) {
    const uint64_t begin = data_start + static_cast<uint64_t>(bounds[0]);
    const auto size = static_cast<uint64_t>(bounds[1] - bounds[0]);
    if (size > 0 && offsets.contains(begin)) continue;
    member.second["data_offsets"] = {end, end + size};
    add_member(header, member.first, std::move(member.second));
    parts.push_back(slice(file, begin, size));
    end += size;
  }
  parts[0] = memory_bytes(file->name(), framed_header(header, 0));
  return parts;
}

}  // namespace pt2kit
