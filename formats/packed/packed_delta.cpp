#include "formats/packed/packed_delta.h"

#include <algorithm>

#include "formats/checkpoint/safetensors.h"
#include "formats/io/json.h"
#include "formats/packed/step_sum.h"
#include "formats/support/limits.h"

namespace pt2kit {
namespace {

const std::string kPackedKey = "pt2kit.packed";
const std::string kPackedVersion = "1";
const std::string kPayloadsName = "pt2kit.payloads";
const std::string kChunksName = "pt2kit.chunks";
const std::string kManifestName = "pt2kit.manifest";
constexpr int64_t kChunkRecordBytes = 25;
constexpr uint32_t kLargestPayload = 32 * kChunkElements;

const Bytes& section(const TensorSet& set, const std::string& name) {
  const auto found = std::ranges::find(set.tensors, name, &NamedTensor::name);
  if (found == set.tensors.end() || !found->tensor.is_row_major()) fail_invalid("the packed delta lacks {}", name);
  return found->tensor.pieces[0].bytes;
}

PackedChunk read_chunk(ByteReader& table, uint64_t& offset) {
  const PackedChunk chunk{table.next<uint64_t>(), table.next<uint64_t>(),  table.next<uint32_t>(),
                          table.next<uint32_t>(), table.next<ChunkMode>(), offset};
  const bool unchanged = chunk.mode == ChunkMode::unchanged;
  if (chunk.mode > ChunkMode::dense || chunk.size > kLargestPayload ||
      (unchanged && (chunk.size != 0 || chunk.base_hash != chunk.result_hash))) {
    fail_damaged("the packed delta is damaged: a chunk's record is malformed");
  }
  offset += chunk.size;
  return chunk;
}

}  // namespace

std::string PackedDelta::fingerprint(uint64_t PackedChunk::* hash) const {
  std::string all;
  for (const PackedTensor& tensor : tensors) {
    for (const PackedChunk& chunk : tensor.chunks) append(all, chunk.*hash);
  }
  return fmt::format("{:016x}", hash_of(as_bytes(all)));
}

void PackedDelta::fail_decoding(const PackedTensor& tensor, std::string_view cause) const {
  fail_damaged("{} is damaged: {}: {}", payloads->name(), printable(tensor.name), cause);
}

DecodedChunk PackedDelta::decode(const PackedTensor& tensor, Range chunk) const {
  const PackedChunk& record = tensor.chunks[static_cast<size_t>(chunk.first / kChunkElements)];
  if (record.mode == ChunkMode::unchanged) return {};
  const auto decode_one = [&](const LaterSteps& steps) {
    const std::string payload = payloads->read_string(steps.offset, steps.size);
    try {
      return decode_chunk(tensor.dtype, steps.mode, payload, chunk.count);
    } catch (const Error& error) {
      fail_decoding(tensor, error.what());
    }
  };
  DecodedChunk decoded = decode_one({record.mode, record.size, record.offset});
  if (!record.later.empty()) {
    StepSum sum(tensor.dtype, chunk.count);
    sum.add(decoded);
    for (const LaterSteps& steps : record.later) sum.add(decode_one(steps));
    decoded = sum.total();
  }
  if (is_reversed) reverse_steps(tensor.dtype, decoded);
  return decoded;
}

StepTally PackedDelta::apply(const PackedTensor& tensor, Range range, std::byte* values) const {
  const DType word = component_of(tensor.dtype);
  StepTally tally;
  for (const Range chunk : cut(range, kChunkElements)) {
    const PackedChunk& record = tensor.chunks[static_cast<size_t>(chunk.first / kChunkElements)];
    const DecodedChunk decoded = decode(tensor, chunk);
    take_steps(word,
               {.values = values + bytes_of(chunk.first - range.first, tensor.dtype),
                .positions = decoded.positions.empty() ? nullptr : decoded.positions.data(),
                .steps = decoded.steps.data(),
                .word_count = static_cast<uint32_t>(chunk.count * components_in(tensor.dtype)),
                .step_count = static_cast<uint32_t>(decoded.steps.size() / size_of(word)),
                .base_hash = record.base_hash,
                .result_hash = record.result_hash},
               tally);
  }
  return tally;
}

void PackedDelta::reverse() {
  is_reversed = !is_reversed;
  for (PackedTensor& tensor : tensors) {
    for (PackedChunk& chunk : tensor.chunks) std::swap(chunk.base_hash, chunk.result_hash);
  }
}

bool is_packed_delta(const TensorSet& set) { return set.metadata.contains(kPackedKey); }

PackedDelta read_packed_delta(const TensorSet& set) {
  return reading_json(set.name, [&] {
    if (const std::string& version = set.metadata.at(kPackedKey); version != kPackedVersion) {
      fail_invalid("packed delta version {} is not one that this pt2kit knows; upgrade pt2kit", printable(version));
    }
    PackedDelta delta{section(set, kPayloadsName), {}};
    const Json manifest = parse_json(section(set, kManifestName)->read_all(limits::kJsonBytes), "its manifest");
    const std::string records = section(set, kChunksName)->read_all(limits::kJsonBytes);
    ByteReader table(records, "the packed delta's table of chunks");
    uint64_t offset = 0;
    for (const auto& [name, record] : to_object(manifest)) {
      const auto dtype = find_dtype(&DTypeInfo::name, to_text(record.at("dtype")));
      if (!dtype)
        fail_invalid("{} has the dtype {}, which this pt2kit does not know", printable(name),
                     printable(to_text(record.at("dtype"))));
      PackedTensor& tensor = delta.tensors.emplace_back(PackedTensor{name, *dtype, to_integers(record.at("shape"))});
      for (const Json& other : member_or_null(record, "tied")) tensor.tied.push_back(to_text(other));
      for (int64_t left = divide_up(element_count(tensor.shape), kChunkElements); left > 0; --left)
        tensor.chunks.push_back(read_chunk(table, offset));
    }
    if (!table.rest().empty() || offset != delta.payloads->size())
      fail_damaged("the packed delta is damaged: its tables and payloads do not add up");
    return delta;
  });
}

PackedWriter::PackedWriter(const OutputFile& file, std::map<std::string, std::string> metadata)
    : file_(file), metadata_(std::move(metadata)) {
  constexpr int64_t kRoomForAnySize = int64_t{1} << 50;
  metadata_[kPackedKey] = kPackedVersion;
  header_bytes_ = header(kRoomForAnySize, kRoomForAnySize, kRoomForAnySize).size();
}

std::string PackedWriter::header(int64_t payload_bytes, int64_t chunks, int64_t manifest_bytes) const {
  return safetensors_header({{kPayloadsName, DType::uint8, {payload_bytes}},
                             {kChunksName, DType::uint8, {chunks, kChunkRecordBytes}},
                             {kManifestName, DType::uint8, {manifest_bytes}}},
                            metadata_, header_bytes_);
}

void PackedWriter::add_payload(std::string_view payload) {
  file_.write(header_bytes_ + payload_bytes_, as_bytes(payload));
  payload_bytes_ += payload.size();
}

uint64_t PackedWriter::finish(const std::vector<PackedTensor>& tensors) {
  std::string table;
  Json manifest = Json::object();
  for (const PackedTensor& tensor : tensors) {
    Json record = {{"dtype", name_of(tensor.dtype)}, {"shape", tensor.shape}};
    if (!tensor.tied.empty()) record["tied"] = tensor.tied;
    add_member(manifest, tensor.name, std::move(record));
    for (const PackedChunk& chunk : tensor.chunks) {
      append(table, chunk.base_hash);
      append(table, chunk.result_hash);
      append(table, chunk.changed);
      append(table, chunk.size);
      append(table, chunk.mode);
    }
  }
  const std::string text = dump_json(manifest);
  file_.write(header_bytes_ + payload_bytes_, as_bytes(table + text));
  file_.write(0, as_bytes(header(static_cast<int64_t>(payload_bytes_), std::ssize(table) / kChunkRecordBytes,
                                 std::ssize(text))));
  return header_bytes_ + payload_bytes_ + table.size() + text.size();
}

}  // namespace pt2kit
