#include "lib/pack/packer.h"

#include <mutex>

#include "formats/packed/chunk_difference.h"
#include "formats/packed/packed_file.h"

namespace pt2kit {
namespace {

/// The comparison of one chunk.
struct PackTask {
  size_t tensor;
  std::vector<Range> pieces;  // The ranges of the chunk that may change.
  PackedChunk record = {};
  CodedChunk coded = {};
  bool is_finished = false;
};

/// A range of a tensor's values. They are used where they lie if the tensor's `memory` is known, and read otherwise.
struct PieceValues {
  PieceValues(const Tensor& tensor, const std::byte* memory, Range range)
      : buffer(memory == nullptr ? bytes_of(range.count, tensor.dtype) : 0),
        data(memory == nullptr ? buffer.data() : memory + bytes_of(range.first, tensor.dtype)) {
    if (memory == nullptr) tensor.read(range, buffer.data());
  }

  Buffer buffer;
  const std::byte* data;
};

/// Codes chunks in batches on all threads, and writes them in order, so that the file does not depend on the threads.
class Packer {
 public:
  Packer(Packing& packing, PackedWriter& writer, Job& job) : packing_(packing), writer_(writer), job_(job) {}

  void pack_tensor(size_t index) {
    packing_.tensors[index].check = packing_.check;
    const std::vector<Range> pieces = pieces_to_compare(packing_.subjects[index]);
    const DType dtype = packing_.tensors[index].dtype;
    job_.advance(packing_.subjects[index].before.byte_count() - bytes_of(count_in(pieces), dtype));
    for (auto first = pieces.begin(); first != pieces.end();) {
      const int64_t chunk = first->first / kChunkElements;
      const auto end =
          std::find_if(first, pieces.end(), [&](Range piece) { return piece.first / kChunkElements != chunk; });
      batch_.push_back({.tensor = index, .pieces = {first, end}, .record = {chunk}});
      batch_bytes_ += bytes_of(count_in(batch_.back().pieces), dtype);
      if (batch_bytes_ >= kBatchBytes) run_batch();
      first = end;
    }
  }

  void run_batch() {
    job_.for_each(batch_.size(), [&](size_t i) {
      compare(batch_[i]);
      write_after(batch_[i]);
    });
    job_.advance(std::exchange(batch_bytes_, 0));
    written_ = 0;
    batch_.clear();
  }

 private:
  /// This bounds the payloads that can wait for one slow thread.
  static constexpr uint64_t kBatchBytes = uint64_t{256} << 20;
  /// The new values of a piece this short are still in the cache when they are compared.
  static constexpr int64_t kPieceElements = int64_t{1} << 15;

  std::vector<Range> pieces_to_compare(const Packing::Subject& subject) const {
    if (packing_.check == BaseCheck::hashes || subject.edits == nullptr || subject.edits->wants_whole_chunks())
      return cut({0, subject.before.count()}, kChunkElements);
    return subject.edits->touched(static_cast<int64_t>(packing_.gap_bytes / size_of(subject.before.dtype)),
                                  subject.before.memory() != nullptr ? kPieceElements : kChunkElements);
  }

  void compare(PackTask& task) const {
    const PackedTensor& tensor = packing_.tensors[task.tensor];
    ChunkDifference difference(tensor.dtype, tensor.range_of(task.record.index));
    for (const Range piece : task.pieces) compare_piece(packing_.subjects[task.tensor], piece, difference, task.record);
    task.coded = difference.encode(row_length_of(tensor.shape));
    task.record.changed = task.coded.changed;
    if (packing_.check == BaseCheck::changes) task.record.checksum_change = difference.checksum_change();
  }

  void compare_piece(const Packing::Subject& subject, Range piece, ChunkDifference& difference,
                     PackedChunk& record) const {
    const size_t size = bytes_of(piece.count, subject.before.dtype);
    // A hash would be a second read of the caller's memory, which must agree with the first.
    const bool reads_once = packing_.check == BaseCheck::changes && subject.edits != nullptr;
    const std::byte* const new_memory = reads_once ? subject.edits->values_in_memory() : nullptr;
    const PieceValues before(subject.before, subject.before.memory(), piece);
    const PieceValues after(subject.after, new_memory, piece);
    if (packing_.check == BaseCheck::hashes) {
      record.base_hash = hash_of({before.data, size});
      record.result_hash = hash_of({after.data, size});
    }
    if (packing_.updates_before) {
      difference.add_and_update(piece, const_cast<std::byte*>(before.data), after.data);
    } else {
      difference.add(piece, before.data, after.data);
    }
    // The comparison has brought the new values into the cache.
    if (new_memory != nullptr) subject.edits->count_in_memory(piece);
  }

  /// Writes the finished tasks that no unfinished task comes before.
  void write_after(PackTask& finished) {
    const std::lock_guard lock(writing_);
    finished.is_finished = true;
    for (; written_ < batch_.size() && batch_[written_].is_finished; ++written_) {
      PackTask& task = batch_[written_];
      const CodedChunk coded = std::move(task.coded);
      if (coded.changed > 0) task.record.payloads.push_back(writer_.add_payload(coded));
      if (coded.changed > 0 || packing_.check == BaseCheck::hashes)
        packing_.tensors[task.tensor].chunks.push_back(std::move(task.record));
    }
  }

  Packing& packing_;
  PackedWriter& writer_;
  Job& job_;
  std::vector<PackTask> batch_;
  uint64_t batch_bytes_ = 0;
  std::mutex writing_;
  size_t written_ = 0;  // The number of the batch's tasks that are in the file.
};

/// A delta that checks only its changes has nothing to say of an unchanged tensor.
std::vector<PackedTensor> listed_tensors(Packing& packing) {
  std::vector<PackedTensor> listed;
  for (size_t i = 0; i < packing.tensors.size(); ++i) {
    const bool is_part_of_base = packing.check == BaseCheck::hashes && !packing.subjects[i].is_cache;
    if (is_part_of_base || packing.tensors[i].changed_words() > 0) listed.push_back(std::move(packing.tensors[i]));
  }
  return listed;
}

}  // namespace

WrittenDelta write_packed(const OutputFile& file, Packing packing, std::map<std::string, std::string> metadata,
                          Job& job) {
  PackedWriter writer(file, std::move(metadata));
  job.expect(packing.weight_bytes);
  Packer packer(packing, writer, job);
  for (size_t index = 0; index < packing.tensors.size(); ++index) packer.pack_tensor(index);
  packer.run_batch();

  WrittenDelta written{{nullptr, listed_tensors(packing)}};
  group_unchanged_tensors(written.tables);
  written.bytes = writer.finish(written.tables);
  return written;
}

}  // namespace pt2kit
