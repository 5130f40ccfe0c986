#include "lib/pack/packer.h"

#include <mutex>

#include "formats/packed/packed_file.h"
#include "lib/pack/pack_task.h"

namespace pt2kit {
namespace {

/// Codes chunks in batches on all threads, and writes them in order, so that the file does not depend on the threads.
class Packer {
 public:
  Packer(Packing& packing, PackedWriter& writer, Job& job) : packing_(packing), writer_(writer), job_(job) {}

  void pack_tensor(size_t index) {
    packing_.tensors[index].check = packing_.check;
    if (const std::optional<Box>& box = packing_.subjects[index].box) return pack_box(index, *box);
    const std::vector<Range> pieces = pieces_to_compare(packing_.subjects[index]);
    const DType dtype = packing_.tensors[index].dtype;
    job_.advance(packing_.subjects[index].before.byte_count() - bytes_of(count_in(pieces), dtype));
    for (auto first = pieces.begin(); first != pieces.end();) {
      const int64_t chunk = first->first / kChunkElements;
      const auto end =
          std::find_if(first, pieces.end(), [&](Range piece) { return piece.first / kChunkElements != chunk; });
      add({.tensor = index, .pieces = {first, end}, .record = {chunk}});
      first = end;
    }
  }

  void run_batch() {
    job_.for_each(batch_.size(), [&](size_t i) {
      batch_[i].run();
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

  void pack_box(size_t index, const Box& box) {
    const bool wants_whole_chunks = packing_.subjects[index].edits->wants_whole_chunks();
    for (const Range positions : cut_at_multiples(box.span(), kChunkElements)) {
      const Range indices = box.indices_in(positions);
      if (indices.count > 0)
        add({.tensor = index,
             .pieces = cut(indices, wants_whole_chunks ? kChunkElements : kPieceElements),
             .record = {positions.first / kChunkElements}});
    }
  }

  void add(ChunkTask chunk) {
    const uint64_t bytes = bytes_of(count_in(chunk.pieces), packing_.tensors[chunk.tensor].dtype);
    if (batch_.empty() || !batch_.back().try_add(chunk)) {
      if (batch_bytes_ >= kBatchBytes) run_batch();
      batch_.emplace_back(packing_, std::move(chunk));
    }
    batch_bytes_ += bytes;
  }

  void write(ChunkTask& chunk) {
    const CodedChunk coded = std::move(chunk.coded);
    if (coded.changed > 0) chunk.record.payloads.push_back(writer_.add_payload(coded));
    if (coded.changed > 0 || packing_.check == BaseCheck::hashes)
      packing_.tensors[chunk.tensor].chunks.push_back(std::move(chunk.record));
  }

  /// Writes the finished tasks that no unfinished task comes before.
  void write_after(PackTask& finished) {
    const std::lock_guard lock(writing_);
    finished.is_finished = true;
    for (; written_ < batch_.size() && batch_[written_].is_finished; ++written_) {
      for (ChunkTask& chunk : batch_[written_].chunks) write(chunk);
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
  PackedWriter writer(file, std::move(metadata), sections_for(packing.files, job));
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
