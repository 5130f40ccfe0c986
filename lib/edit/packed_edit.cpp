#include "lib/edit/packed_edit.h"

#include <algorithm>
#include <atomic>

#include "formats/support/fail.h"
#include "formats/support/per_thread.h"
#include "gpu/host_stream.h"
#include "lib/edit/staged_tile.h"

namespace pt2kit {
namespace {

/// A thread that applies a chunk in many small ranges decodes it once.
struct LastDecoded {
  std::pair<uint64_t, int64_t> key;  // The edit's serial number, and the chunk's index.
  DecodedChunk decoded;
};

std::atomic<uint64_t> packed_edits_made = 0;

/// Restates ranges of elements as ranges of words that count from `origin`.
std::vector<Range> as_words(std::vector<Range> ranges, int64_t origin, DType dtype) {
  for (Range& range : ranges)
    range = {(range.first - origin) * components_in(dtype), range.count * components_in(dtype)};
  return ranges;
}

/// Whether listing the positions where a chunk changes is likely to leave much of the chunk out.
bool changes_few_words(const PackedChunk& chunk) {
  constexpr uint32_t kFewWords = 64;
  return chunk.changed <= kFewWords ||
         std::ranges::all_of(chunk.payloads, [](const Payload& payload) { return payload.mode == ChunkMode::rows; });
}

}  // namespace

PackedEdit::PackedEdit(std::shared_ptr<const PackedDelta> delta, const PackedTensor& tensor, OnMisfit on_misfit)
    : delta_(std::move(delta)), tensor_(tensor), on_misfit_(on_misfit), serial_(++packed_edits_made) {}

std::vector<PackedChunk> PackedEdit::chunks_in(Range range) const {
  const std::span<const PackedChunk> listed = tensor_.chunks_in(range);
  std::vector<PackedChunk> chunks(listed.begin(), listed.end());
  if (tensor_.check != BaseCheck::group) return chunks;
  for (const Range part : cut_at_multiples(range, kChunkElements)) chunks.push_back({part.first / kChunkElements});
  return chunks;
}

uint64_t PackedEdit::digest_factor(const PackedChunk& chunk) const {
  return tensor_.check == BaseCheck::group ? HashGroup::digest_factor(chunk.index) : 0;
}

bool PackedEdit::lies_within(const PackedChunk& chunk, Range range) const {
  return intersect(tensor_.range_of(chunk.index), range) == tensor_.range_of(chunk.index);
}

EditTally PackedEdit::tally_of(const StepTally& steps) const {
  if (steps.wrong_results > 0) delta_->fail_decoding(tensor_, "a chunk does not give the result that it names");
  return {.cast = {.nan = steps.new_nans,
                   .infinite = steps.new_infinities,
                   .positive_infinite = steps.new_positive_infinities},
          .base_chunks = steps.base_chunks,
          .result_chunks = steps.result_chunks,
          .foreign_chunks = steps.foreign_chunks,
          .checksum_error = tensor_.check == BaseCheck::changes ? steps.checksum_change : 0,
          .digest = steps.digest};
}

void PackedEdit::apply(Range range, std::byte* values, EditTally& tally) const {
  for (const PackedChunk& chunk : chunks_in(range)) {
    EditTally own;
    if (tensor_.is_checked_whole()) {
      apply_with_hashes(chunk, range, values, own);
    } else {
      apply_changes(chunk, range, values, own);
    }
    const bool is_misfit =
        own.foreign_chunks + own.result_chunks > 0 || (own.checksum_error != 0 && lies_within(chunk, range));
    if (is_misfit && on_misfit_ == OnMisfit::fail)
      delta_->fail_decoding(tensor_, "it does not fit the version before it");
    tally.merge(own);
  }
}

void PackedEdit::apply_with_hashes(const PackedChunk& chunk, Range range, std::byte* values, EditTally& tally) const {
  if (!lies_within(chunk, range)) {
    ++tally.foreign_chunks;
    return;
  }
  const DType word = component_of(tensor_.dtype);
  const Range own = tensor_.range_of(chunk.index);
  const DecodedChunk decoded = delta_->decode(tensor_, chunk);
  StepTally steps;
  take_steps(word,
             {.values = values + bytes_of(own.first - range.first, tensor_.dtype),
              .positions = decoded.positions.empty() ? nullptr : decoded.positions.data(),
              .steps = decoded.steps.data(),
              .word_count = static_cast<uint32_t>(own.count * components_in(tensor_.dtype)),
              .step_count = static_cast<uint32_t>(decoded.steps.size() / size_of(word)),
              .base_hash = chunk.base_hash,
              .result_hash = chunk.result_hash,
              .digest_factor = digest_factor(chunk)},
             steps);
  tally = tally_of(steps);
  tally.digested_chunks = tensor_.check == BaseCheck::group ? 1 : 0;
}

const DecodedChunk& PackedEdit::decode_for_parts(const PackedChunk& chunk) const {
  auto& last = per_thread<LastDecoded>();
  if (const std::pair key(serial_, chunk.index); last.key != key) last = {key, delta_->decode(tensor_, chunk)};
  return last.decoded;
}

// If the chunk is applied in several ranges, the range with its first change accounts for the chunk's checksum change.
void PackedEdit::apply_changes(const PackedChunk& chunk, Range range, std::byte* values, EditTally& tally) const {
  const DType word = component_of(tensor_.dtype);
  const Range own = tensor_.range_of(chunk.index);
  const Range part = intersect(own, range);
  DecodedChunk decoded;
  bool has_first_change = true;
  if (part == own) {
    decoded = delta_->decode(tensor_, chunk);
  } else {
    const DecodedChunk& all = decode_for_parts(chunk);
    const Range words = as_words({part}, own.first, tensor_.dtype)[0];
    decoded = steps_within(tensor_.dtype, all, std::array{words});
    has_first_change = intersect(words, {all.positions.empty() ? 0 : all.positions[0], 1}).count > 0;
  }

  std::byte* const first = values + bytes_of(part.first - range.first, tensor_.dtype);
  const Move words{.packed = decoded.steps.data(),
                   .count = static_cast<uint32_t>(decoded.steps.size() / size_of(word)),
                   .word_bytes = static_cast<uint32_t>(size_of(word)),
                   .base = first,
                   .positions = {.ids = decoded.positions.empty() ? nullptr : decoded.positions.data()}};
  HostStream stream;
  stream.step_words(word, words, part.first * components_in(tensor_.dtype),
                    [&](const StepTally& steps) { tally = tally_of(steps); });
  stream.move(words, Direction::scatter);
  tally.base_chunks = 1;
  if (has_first_change && tensor_.check == BaseCheck::changes) tally.checksum_error -= chunk.checksum_change;
}

void PackedEdit::apply_to(StagedTile& staged, Range range, Outcome& outcome) const {
  const std::vector<PackedChunk> records = chunks_in(range);
  if (!std::ranges::all_of(records, [&](const PackedChunk& chunk) { return lies_within(chunk, range); }))
    return apply_to_partial(staged, range, outcome);
  std::vector<TileChunk> chunks;
  EditTally tally;
  for (const PackedChunk& chunk : records) {
    chunks.push_back({.decoded = delta_->decode(tensor_, chunk),
                      .words = as_words({tensor_.range_of(chunk.index)}, range.first, tensor_.dtype)[0],
                      .base_hash = chunk.base_hash,
                      .result_hash = chunk.result_hash,
                      .digest_factor = digest_factor(chunk)});
    if (tensor_.check == BaseCheck::changes) tally.checksum_error -= chunk.checksum_change;
  }
  const auto report = [this, &outcome](const StepTally& steps) { outcome.add(tally_of(steps)); };
  if (tensor_.is_checked_whole()) {
    staged.take_checked_steps(chunks, report);
    tally.digested_chunks = tensor_.check == BaseCheck::group ? chunks.size() : 0;
  } else {
    staged.take_steps(chunks, report);
    tally.base_chunks = chunks.size();
  }
  outcome.add(tally);
}

bool PackedEdit::check_by_known_hash(const PackedChunk& chunk, EditTally& tally) const {
  const bool changes = !chunk.payloads.empty();
  const auto known = known_hashes_.find(chunk.index);
  if (tensor_.check != BaseCheck::hashes || known == known_hashes_.end()) {
    tally.unchecked_chunks += changes ? 1 : 0;
  } else if (known->second != chunk.base_hash) {
    ++(known->second == chunk.result_hash ? tally.result_chunks : tally.foreign_chunks);
    return false;
  }
  tally.base_chunks += changes ? 1 : 0;
  return changes;
}

void PackedEdit::apply_to_partial(StagedTile& staged, Range range, Outcome& outcome) const {
  const Box whole(element_count(tensor_.shape), {0, element_count(tensor_.shape)});
  const Box& box = staged.box() != nullptr ? *staged.box() : whole;
  std::vector<TileChunk> chunks;
  EditTally tally;
  for (const PackedChunk& chunk : chunks_in(range)) {
    const Range own = tensor_.range_of(chunk.index);
    const std::vector<Range> held = box.runs_in(intersect(own, range));
    if (held.empty() || !check_by_known_hash(chunk, tally)) continue;
    chunks.push_back(
        {.decoded =
             steps_within(tensor_.dtype, delta_->decode(tensor_, chunk), as_words(held, own.first, tensor_.dtype)),
         .words = as_words({box.indices_in(intersect(own, range))}, box.indices_in(range).first, tensor_.dtype)[0]});
  }
  staged.take_steps(chunks, [this, &outcome](const StepTally& steps) { outcome.add({.cast = tally_of(steps).cast}); });
  outcome.add(tally);
}

std::shared_ptr<const Edit> PackedEdit::follow_hashes(const ChunkHashes& before, ChunkHashes& after) const {
  if (tensor_.check != BaseCheck::hashes)
    return tensor_.check == BaseCheck::group ? nullptr : Edit::follow_hashes(before, after);
  // The plan is refused unless every chunk ends as the delta's result.
  for (const PackedChunk& chunk : tensor_.chunks) {
    if (before.contains(chunk.index) || !chunk.payloads.empty()) after[chunk.index] = chunk.result_hash;
  }
  auto checking = std::make_shared<PackedEdit>(delta_, tensor_, on_misfit_);
  checking->known_hashes_ = before;
  return checking;
}

// With a wide gap each changed chunk is listed whole, so that a staged tile can check it.
std::optional<std::vector<Range>> PackedEdit::touched(int64_t gap) const {
  if (tensor_.is_checked_whole()) return std::nullopt;
  std::vector<Range> ranges;
  const auto add = [&](Range range) {
    if (ranges.empty() || range.first > ranges.back().end() + gap) ranges.push_back(range);
    ranges.back().count = range.end() - ranges.back().first;
  };
  for (const PackedChunk& chunk : tensor_.chunks) {
    const Range own = tensor_.range_of(chunk.index);
    const DecodedChunk decoded =
        gap < kChunkElements / 2 && changes_few_words(chunk) ? delta_->decode(tensor_, chunk) : DecodedChunk();
    if (decoded.positions.empty()) add(own);
    for (const uint32_t position : decoded.positions) add({own.first + position / components_in(tensor_.dtype), 1});
  }
  return ranges;
}

bool PackedEdit::same_as(const Edit& other) const {
  const auto* packed = dynamic_cast<const PackedEdit*>(&other);
  return packed != nullptr && tensor_.signature() == packed->tensor_.signature();
}

}  // namespace pt2kit
