#include "formats/packed/packed_file.h"

#include <zstd.h>

#include <algorithm>
#include <array>
#include <set>

#include "formats/checkpoint/safetensors.h"
#include "formats/io/json.h"
#include "formats/support/limits.h"

namespace pt2kit {
namespace {

const std::string kPackedKey = "pt2kit.packed";
const std::string kPayloadsName = "pt2kit.payloads";
const std::string kChunksName = "pt2kit.chunks";
const std::string kManifestName = "pt2kit.manifest";
constexpr uint32_t kLargestPayload = 32 * kChunkElements;
constexpr std::array<std::string_view, 3> kCheckNames = {"hashes", "changes", "group"};

const Bytes& section(const TensorSet& set, const std::string& name) {
  const auto found = std::ranges::find(set.tensors, name, &NamedTensor::name);
  if (found == set.tensors.end() || !found->tensor.is_row_major()) fail_invalid("the packed delta lacks {}", name);
  return found->tensor.pieces[0].bytes;
}

[[noreturn]] void fail_tables(std::string_view cause) { fail_damaged("the packed delta is damaged: {}", cause); }

/// A zstd frame that states its size and ends with a checksum.
std::string compressed_table(const std::string& table) {
  const std::unique_ptr<ZSTD_CCtx, size_t (*)(ZSTD_CCtx*)> context(ZSTD_createCCtx(), ZSTD_freeCCtx);
  if (!context) throw std::bad_alloc();
  ZSTD_CCtx_setParameter(context.get(), ZSTD_c_checksumFlag, 1);
  std::string frame(ZSTD_compressBound(table.size()), '\0');
  const size_t size = ZSTD_compress2(context.get(), frame.data(), frame.size(), table.data(), table.size());
  if (ZSTD_isError(size) != 0) fail_out_of_memory("cannot compress: {}", ZSTD_getErrorName(size));
  frame.resize(size);
  return frame;
}

std::string decompressed_table(const ByteSource& bytes) {
  const std::string frame = bytes.read_all(limits::kPackedTableBytes);
  const uint64_t size = ZSTD_getFrameContentSize(frame.data(), frame.size());
  if (size > limits::kPackedTableBytes) fail_tables("a table is no zstd frame, or is past the limit for its size");
  std::string table(size, '\0');
  if (ZSTD_decompress(table.data(), table.size(), frame.data(), frame.size()) != size)
    fail_tables("a table does not decompress");
  return table;
}

/// Reads the manifest and the table of chunks, which describe the same tensors in the same order.
class TableReader {
 public:
  TableReader(Bytes payloads, std::string table)
      : delta_{std::move(payloads), {}}, text_(std::move(table)), table_(text_, "the packed delta's table of chunks") {}

  PackedDelta read_version_1(const Json& manifest) {
    for (const auto& [name, record] : to_object(manifest)) {
      PackedTensor& tensor = add_tensor(name, record);
      for (int64_t index = 0, count = tensor.chunk_count(); index < count; ++index) {
        PackedChunk chunk{.index = index, .base_hash = table_.next<uint64_t>(), .result_hash = table_.next<uint64_t>()};
        read_payload(chunk);
        add_chunk(tensor, std::move(chunk));
      }
    }
    return finish();
  }

  PackedDelta read_version_2(const Json& manifest, bool may_repeat_names) {
    const auto group_size = static_cast<size_t>(std::max<int64_t>(integer_at(manifest, "group_size"), 1));
    std::set<std::string> names;
    std::string name;
    for (const Json& record : to_array(manifest.at("tensors"))) {
      const auto shared = static_cast<uint64_t>(integer_at(record, "prefix"));
      if (shared > std::min<uint64_t>(name.size(), limits::kNameBytes)) fail_tables("a name is malformed");
      name = name.substr(0, shared) + to_text(record.at("name"));
      if (!names.insert(name).second && !may_repeat_names) fail_tables("a name repeats");
      PackedTensor& tensor = add_tensor(name, record);
      tensor.check = check_named(to_text(record.at("check")));
      read_chunks(tensor, integer_at(record, "chunks"));
      if (tensor.check == BaseCheck::group) add_to_group(group_size);
    }
    for (HashGroup& group : delta_.groups) group.hash = table_.next<uint64_t>();
    return finish();
  }

 private:
  static BaseCheck check_named(const std::string& name) {
    const auto* known = std::ranges::find(kCheckNames, name);
    if (known == kCheckNames.end()) fail_invalid("the check {} is not one that this pt2kit knows", printable(name));
    return static_cast<BaseCheck>(known - kCheckNames.begin());
  }

  PackedTensor& add_tensor(const std::string& name, const Json& record) {
    check_tensor_count(delta_.tensors.size() + 1);
    const auto dtype = find_dtype(&DTypeInfo::name, to_text(record.at("dtype")));
    if (!dtype)
      fail_invalid("{} has the dtype {}, which this pt2kit does not know", printable(name),
                   printable(to_text(record.at("dtype"))));
    PackedTensor& tensor = delta_.tensors.emplace_back(PackedTensor{name, *dtype, to_integers(record.at("shape"))});
    for (const Json& other : member_or_null(record, "tied")) tensor.tied.push_back(to_text(other));
    return tensor;
  }

  void read_chunks(PackedTensor& tensor, int64_t count) {
    const int64_t all = tensor.chunk_count();
    if (tensor.is_checked_whole() && count != (tensor.check == BaseCheck::hashes ? all : 0))
      fail_tables("a tensor has the wrong number of chunks");
    for (int64_t least = 0; count > 0; --count) {
      PackedChunk chunk{.index = table_.next<uint32_t>()};
      if (chunk.index < std::exchange(least, chunk.index + 1) || chunk.index >= all)
        fail_tables("its chunks are out of order");
      read_payload(chunk);
      const auto payload_hash = table_.next<uint32_t>();
      for (Payload& payload : chunk.payloads) payload.hash = payload_hash;
      if (tensor.check == BaseCheck::hashes) {
        chunk.base_hash = table_.next<uint64_t>();
        chunk.result_hash = table_.next<uint64_t>();
      } else {
        chunk.checksum_change = table_.next<uint64_t>();
      }
      add_chunk(tensor, std::move(chunk));
    }
  }

  void read_payload(PackedChunk& chunk) {
    chunk.changed = table_.next<uint32_t>();
    const auto size = table_.next<uint32_t>();
    const auto mode = table_.next<ChunkMode>();
    if (mode > ChunkMode::dense || size > (mode == ChunkMode::unchanged ? 0 : kLargestPayload))
      fail_tables("a chunk's record is malformed");
    if (mode != ChunkMode::unchanged) chunk.payloads.push_back({mode, size, offset_});
    offset_ += size;
  }

  static void add_chunk(PackedTensor& tensor, PackedChunk chunk) {
    if (chunk.payloads.empty() && (chunk.base_hash != chunk.result_hash || tensor.check != BaseCheck::hashes))
      fail_tables("a chunk's record is malformed");
    tensor.chunks.push_back(std::move(chunk));
  }

  void add_to_group(size_t group_size) {
    if (delta_.groups.empty() || delta_.groups.back().tensors.size() == group_size) delta_.groups.emplace_back();
    delta_.groups.back().tensors.push_back(delta_.tensors.size() - 1);
  }

  PackedDelta finish() {
    if (!table_.rest().empty() || offset_ != delta_.payloads->size())
      fail_tables("its tables and payloads do not add up");
    return std::move(delta_);
  }

  PackedDelta delta_;
  std::string text_;
  ByteReader table_;
  uint64_t offset_ = 0;
};

/// The number of bytes that two names begin with alike. It stops before the first character that is not ASCII.
size_t shared_prefix(const std::string& a, const std::string& b) {
  const auto is_shared = [](char x, char y) { return x == y && static_cast<unsigned char>(x) < 0x80; };
  return std::min<size_t>(static_cast<size_t>(std::ranges::mismatch(a, b, is_shared).in1 - a.begin()),
                          limits::kNameBytes);
}

std::string manifest_of(const PackedDelta& delta) {
  std::string records;
  const std::string* last = nullptr;
  for (const PackedTensor& tensor : delta.tensors) {
    const size_t shared = last == nullptr ? 0 : shared_prefix(*last, tensor.name);
    Json record = {{"prefix", shared},
                   {"name", tensor.name.substr(shared)},
                   {"dtype", name_of(tensor.dtype)},
                   {"shape", tensor.shape},
                   {"check", kCheckNames.at(static_cast<size_t>(tensor.check))},
                   {"chunks", tensor.chunks.size()}};
    if (!tensor.tied.empty()) record["tied"] = tensor.tied;
    records += (last == nullptr ? "" : ",") + dump_json(record);
    last = &tensor.name;
  }
  return fmt::format(R"({{"group_size":{},"tensors":[{}]}})", delta.groups.empty() ? 0 : delta.groups[0].tensors.size(),
                     records);
}

std::string chunk_table_of(const PackedDelta& delta) {
  const Payload no_payload{.hash = 0};
  std::string table;
  for (const PackedTensor& tensor : delta.tensors) {
    for (const PackedChunk& chunk : tensor.chunks) {
      const Payload& payload = chunk.payloads.empty() ? no_payload : chunk.payloads[0];
      append(table, std::array{static_cast<uint32_t>(chunk.index), chunk.changed, payload.size});
      append(table, payload.mode);
      append(table, payload.hash.value_or(0));
      if (tensor.check == BaseCheck::hashes) {
        append(table, std::array{chunk.base_hash, chunk.result_hash});
      } else {
        append(table, chunk.checksum_change);
      }
    }
  }
  for (const HashGroup& group : delta.groups) append(table, group.hash);
  return table;
}

}  // namespace

bool is_packed_delta(const TensorSet& set) { return set.metadata.contains(kPackedKey); }

PackedDelta read_packed_delta(const TensorSet& set, bool may_repeat_names) {
  return reading_json(set.name, [&] {
    const std::string& version = set.metadata.at(kPackedKey);
    if (version != "1" && version != "2")
      fail_invalid("packed delta version {} is not one that this pt2kit knows; upgrade pt2kit", printable(version));
    const auto table = [&](const std::string& name) {
      return version == "1" ? section(set, name)->read_all(limits::kJsonBytes)
                            : decompressed_table(*section(set, name));
    };
    TableReader reader(section(set, kPayloadsName), table(kChunksName));
    const Json manifest = parse_json(table(kManifestName), "its manifest");
    if (version == "1") return reader.read_version_1(manifest);
    if (std::ssize(set.tensors) > 3 + std::ranges::count_if(set.tensors, is_file_section, &NamedTensor::name))
      fail_invalid("the packed delta has parts that this pt2kit does not know; upgrade pt2kit");
    return reader.read_version_2(manifest, may_repeat_names);
  });
}

PackedWriter::PackedWriter(const OutputFile& file, std::map<std::string, std::string> metadata,
                           std::vector<FileSection> sections)
    : file_(file), metadata_(std::move(metadata)), sections_(std::move(sections)) {
  constexpr uint64_t kRoomForAnySize = uint64_t{1} << 50;
  metadata_[kPackedKey] = "2";
  header_bytes_ = header(kRoomForAnySize, kRoomForAnySize, kRoomForAnySize).size();
}

std::string PackedWriter::header(uint64_t payload_bytes, uint64_t table_bytes, uint64_t manifest_bytes) const {
  std::vector<SafetensorsItem> items{{kPayloadsName, DType::uint8, {static_cast<int64_t>(payload_bytes)}},
                                     {kChunksName, DType::uint8, {static_cast<int64_t>(table_bytes)}},
                                     {kManifestName, DType::uint8, {static_cast<int64_t>(manifest_bytes)}}};
  for (const auto& [name, content] : sections_)
    items.push_back({name, DType::uint8, {static_cast<int64_t>(content->size())}});
  return safetensors_header(items, metadata_, header_bytes_);
}

Payload PackedWriter::add_payload(const CodedChunk& coded) {
  constexpr size_t kWriteBytes = 256 << 10;
  const Payload payload{coded.mode, static_cast<uint32_t>(coded.payload.size()), written_bytes_ + pending_.size(),
                        Payload::hash_for(coded.payload)};
  pending_ += coded.payload;
  if (pending_.size() >= kWriteBytes) flush();
  return payload;
}

// Most deltas are too short for the file's own writeback to begin, so each full block goes to the disk at once.
void PackedWriter::flush() {
  constexpr uint64_t kBlock = 1 << 20;
  const uint64_t offset = header_bytes_ + written_bytes_;
  file_.write(offset, as_bytes(pending_));
  const uint64_t begin = offset / kBlock * kBlock;
  const uint64_t end = (offset + pending_.size()) / kBlock * kBlock;
  if (end > begin) file_.file().send_to_disk(begin, end - begin);
  written_bytes_ += pending_.size();
  pending_.clear();
}

uint64_t PackedWriter::finish(const PackedDelta& delta) {
  flush();
  const std::string table = compressed_table(chunk_table_of(delta));
  const std::string manifest = compressed_table(manifest_of(delta));
  file_.write(header_bytes_ + written_bytes_, as_bytes(table + manifest));
  file_.write(0, as_bytes(header(written_bytes_, table.size(), manifest.size())));
  uint64_t size = header_bytes_ + written_bytes_ + table.size() + manifest.size();
  for (const FileSection& section : sections_) size += file_.write_all(size, *section.content);
  file_.file().send_to_disk(0, size);
  return size;
}

void group_unchanged_tensors(PackedDelta& delta) {
  constexpr size_t kMostGroups = 4096;
  std::vector<size_t> unchanged;
  for (size_t i = 0; i < delta.tensors.size(); ++i) {
    if (delta.tensors[i].check == BaseCheck::hashes && delta.tensors[i].changed_words() == 0) unchanged.push_back(i);
  }
  if (unchanged.size() <= kMostGroups) return;
  const auto group_size = static_cast<int64_t>(divide_up(unchanged.size(), kMostGroups));
  for (const Range members : cut({0, std::ssize(unchanged)}, group_size)) {
    HashGroup& group = delta.groups.emplace_back();
    group.tensors.assign(unchanged.begin() + members.first, unchanged.begin() + members.end());
    std::vector<uint64_t> digests;
    for (const size_t index : group.tensors) {
      PackedTensor& tensor = delta.tensors[index];
      uint64_t& digest = digests.emplace_back();
      for (const PackedChunk& chunk : tensor.chunks) digest += chunk.base_hash * HashGroup::digest_factor(chunk.index);
      tensor.check = BaseCheck::group;
      tensor.chunks = {};
    }
    group.hash = HashGroup::hash_for(digests);
  }
}

}  // namespace pt2kit
