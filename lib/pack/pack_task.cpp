#include "lib/pack/pack_task.h"

#include "lib/edit/value_reader.h"

namespace pt2kit {
namespace {

/// A range of a tensor's values. They are used where they lie if their address is known, and read otherwise.
struct PieceValues {
  PieceValues(const Tensor& tensor, Range range, const std::byte* address)
      : buffer(address == nullptr ? bytes_of(range.count, tensor.dtype) : 0),
        data(address == nullptr ? buffer.data() : address) {
    if (address == nullptr) tensor.read(range, buffer.data());
  }

  Buffer buffer;
  const std::byte* data;
};

const std::byte* address_of(const Tensor& tensor, Range range) {
  return tensor.memory() == nullptr ? nullptr : tensor.memory() + bytes_of(range.first, tensor.dtype);
}

}  // namespace

PackTask::PackTask(const Packing& packing, ChunkTask first) : packing_(&packing), bytes_(room_for(first)) {
  if (const std::optional<GpuTensor> source = gpu_source_of(first)) add_download(*source, first);
  chunks.push_back(std::move(first));
}

// A hash would be a second read of the caller's memory, which must agree with the first.
const ValueReader* PackTask::replacement_of(const ChunkTask& chunk) const {
  const ViewEdits* edits = subject_of(chunk).edits;
  return packing_->check == BaseCheck::changes && edits != nullptr ? edits->replacement() : nullptr;
}

std::optional<GpuTensor> PackTask::gpu_source_of(const ChunkTask& chunk) const {
  const ValueReader* values = replacement_of(chunk);
  return values != nullptr && can_convert_on_gpu(values->source.dtype, values->dtype) ? gpu_tensor_of(values->source)
                                                                                      : std::nullopt;
}

uint64_t PackTask::room_for(const ChunkTask& chunk) const {
  return round_up<uint64_t>(bytes_of(count_in(chunk.pieces), subject_of(chunk).before.dtype), kAccessBytes);
}

bool PackTask::try_add(ChunkTask& chunk) {
  const std::optional<GpuTensor> source = reader_ != nullptr ? gpu_source_of(chunk) : std::nullopt;
  const bool joins_download = source && source->reader == reader_ && bytes_ < Stream::kLargestTile;
  const bool joins_tile = subject_of(chunk).comparer && chunk.tensor == chunks[0].tensor &&
                          bytes_ + room_for(chunk) <= Stream::kLargestTile;
  if (!joins_download && !joins_tile) return false;
  if (source && joins_download) add_download(*source, chunk);
  bytes_ += room_for(chunk);
  chunks.push_back(std::move(chunk));
  return true;
}

void PackTask::run() {
  if (subject_of(chunks[0]).comparer) return compare_in_place();
  if (reader_ != nullptr) return download_and_compare();
  compare(chunks[0], {});
}

void PackTask::compare_in_place() {
  const PackedTensor& tensor = packing_->tensors[chunks[0].tensor];
  const int64_t first = chunks.front().pieces[0].first;
  const std::vector<ComparedChunk> found =
      subject_of(chunks[0]).comparer({first, chunks.back().pieces[0].end() - first});
  for (size_t i = 0; i < chunks.size(); ++i) {
    ChunkTask& chunk = chunks[i];
    chunk.coded = encode_chunk(tensor.dtype, {found[i].changes.positions, found[i].changes.steps.data()},
                               chunk.pieces[0], row_length_of(tensor.shape));
    chunk.record.changed = chunk.coded.changed;
    chunk.record.base_hash = found[i].before_hash;
    chunk.record.result_hash = found[i].after_hash;
  }
}

// A replacement from a GPU is compared by whole chunks, so each chunk is one piece.
void PackTask::add_download(const GpuTensor& source, const ChunkTask& chunk) {
  reader_ = source.reader;
  downloads_.push_back({source.view, chunk.pieces[0], subject_of(chunk).before.dtype});
}

void PackTask::download_and_compare() {
  reader_->download(downloads_, [&] {
    for (size_t i = 0; i < chunks.size(); ++i) compare(chunks[i], {downloads_[i].values, &downloads_[i].tally});
  });
}

void PackTask::compare(ChunkTask& chunk, NewValues downloaded) const {
  const PackedTensor& tensor = packing_->tensors[chunk.tensor];
  const ValueReader* values = replacement_of(chunk);
  const bool needs_no_cast = downloaded.data == nullptr && values != nullptr && values->source.dtype == values->dtype;
  ChunkDifference difference(tensor.dtype, tensor.range_of(chunk.record.index));
  for (const Range piece : chunk.pieces)
    compare_piece(chunk, piece, needs_no_cast ? NewValues{address_of(values->source, piece)} : downloaded, difference);
  chunk.coded = difference.encode(row_length_of(tensor.shape));
  chunk.record.changed = chunk.coded.changed;
  if (packing_->check == BaseCheck::changes) chunk.record.checksum_change = difference.checksum_change();
}

void PackTask::compare_piece(ChunkTask& chunk, Range piece, NewValues found, ChunkDifference& difference) const {
  const Packing::Subject& subject = subject_of(chunk);
  const PieceValues before(subject.before, piece, address_of(subject.before, piece));
  const PieceValues after(subject.after, piece, found.data);
  if (packing_->check == BaseCheck::hashes) {
    const size_t size = bytes_of(piece.count, subject.before.dtype);
    chunk.record.base_hash = hash_of({before.data, size});
    chunk.record.result_hash = hash_of({after.data, size});
  }
  uint64_t offset = 0;
  const auto add_run = [&](Range run) {
    if (packing_->updates_before) {
      difference.add_and_update(run, const_cast<std::byte*>(before.data) + offset, after.data + offset);
    } else {
      difference.add(run, before.data + offset, after.data + offset);
    }
    offset += bytes_of(run.count, subject.before.dtype);
  };
  if (subject.box) {
    std::ranges::for_each(subject.box->runs_in(subject.box->positions_of(piece)), add_run);
  } else {
    add_run(piece);
  }
  if (found.data == nullptr) return;
  // The values are counted after the comparison, which has brought them into the cache.
  CastTally tally = found.tally != nullptr ? *found.tally : CastTally();
  if (found.tally == nullptr) tally_copied(subject.before.dtype, after.data, static_cast<size_t>(piece.count), tally);
  subject.edits->account_for(piece, before.data, after.data, tally);
}

}  // namespace pt2kit
