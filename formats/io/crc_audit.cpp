#include "formats/io/crc_audit.h"

#include <map>
#include "formats/io/buffer.h"
#include "formats/io/crc.h"
#include "formats/support/text.h"

namespace pt2kit {

class CrcAudit::Watched final : public ByteSource {
 public:
  struct Gap {
    const Watched* entry;
    uint64_t offset, size;
  };

  Watched(Bytes bytes, uint32_t expected)
      : ByteSource(bytes->name(), bytes->size()), bytes_(std::move(bytes)), expected_(expected) {}

  std::optional<FileExtent> extent() const override { return bytes_->extent(); }
  bool was_read() const { return was_read_; }

  void list_gaps(std::vector<Gap>& gaps) const {
    constexpr uint64_t kLargestGap = uint64_t{4} << 20;
    uint64_t at = 0;
    const auto reach = [&](uint64_t end) {
      for (; at < end; at += gaps.back().size) gaps.push_back({this, at, std::min(kLargestGap, end - at)});
    };
    for (const auto& [offset, run] : runs_) {
      reach(offset);
      at += run.size;
    }
    reach(size());
  }

  void fill(const Gap& gap) const {
    const Buffer block(std::min(gap.size, kCachedBytes));
    uint32_t crc = 0;
    for (uint64_t done = 0; done < gap.size; done += block.size()) {
      const ByteSpan part = block.span().first(std::min<uint64_t>(block.size(), gap.size - done));
      bytes_->read(gap.offset + done, part);
      crc = extend_crc(crc, part);
    }
    record(gap.offset, {gap.size, crc});
  }

  bool is_intact() const {
    uint32_t crc = 0;
    for (const auto& [offset, run] : runs_) crc = crc_concat(crc, run.crc, run.size);
    return crc == expected_;
  }

 private:
  // A block of this size is still in the L2 cache when the read returns.
  static constexpr uint64_t kCachedBytes = 128 << 10;

  struct Run {
    uint64_t size;
    uint32_t crc;
  };

  void read_within(uint64_t offset, ByteSpan out) const override {
    // Smaller reads are not recorded, since reading them again is cheaper.
    constexpr uint64_t kSmallestRecorded = 32 << 10;
    was_read_ = true;
    if (out.size() < kSmallestRecorded && out.size() != size()) return bytes_->read(offset, out);
    uint32_t crc = 0;
    for (uint64_t done = 0; done < out.size(); done += kCachedBytes) {
      const ByteSpan part = out.subspan(done, std::min(kCachedBytes, out.size() - done));
      bytes_->read(offset + done, part);
      crc = extend_crc(crc, part);
    }
    record(offset, {out.size(), crc});
  }

  void record(uint64_t offset, Run run) const {
    const std::lock_guard lock(mutex_);
    const auto next = runs_.lower_bound(offset);
    if (next != runs_.end() && next->first < offset + run.size) return;
    if (next != runs_.begin()) {
      auto& [start, previous] = *std::prev(next);
      if (start + previous.size > offset) return;
      if (start + previous.size == offset) {
        previous = {previous.size + run.size, crc_concat(previous.crc, run.crc, run.size)};
        return;
      }
    }
    runs_.emplace_hint(next, offset, run);
  }

  Bytes bytes_;
  uint32_t expected_;
  mutable std::atomic<bool> was_read_ = false;
  mutable std::mutex mutex_;
  mutable std::map<uint64_t, Run> runs_;
};

Bytes CrcAudit::watch(Bytes bytes, uint32_t expected_crc) {
  const std::lock_guard lock(mutex_);
  return watched_.emplace_back(std::make_shared<Watched>(std::move(bytes), expected_crc));
}

std::vector<std::string> CrcAudit::check(Job& job, bool unread_too) {
  std::vector<const Watched*> entries;
  std::vector<Watched::Gap> gaps;
  for (const auto& entry : watched_) {
    if (unread_too || entry->was_read()) entries.push_back(entry.get());
  }
  // Reading an inner entry reads its outer entry too, which could cover part of a gap that is already listed. So inner
  // entries are watched later than outer ones, and each round lists what is still missing.
  do {
    gaps.clear();
    for (auto entry = entries.rbegin(); entry != entries.rend(); ++entry) (*entry)->list_gaps(gaps);
    for (const auto& gap : gaps) job.expect(gap.size);
    job.for_each(gaps.size(), [&](size_t index) {
      gaps[index].entry->fill(gaps[index]);
      job.advance(gaps[index].size);
    });
  } while (!gaps.empty());
  std::vector<std::string> damaged;
  for (const Watched* entry : entries) {
    if (!entry->is_intact()) damaged.push_back(entry->name());
  }
  return damaged;
}

void CrcAudit::finish_with_warnings(Job& job, std::vector<std::string>& warnings) {
  for (const std::string& name : check(job, false))
    warnings.push_back(name + ": damaged: the bytes do not match their CRC");
}

void CrcAudit::finish(Job& job) {
  const std::vector<std::string> damaged = check(job, false);
  if (!damaged.empty()) fail_crc(join(damaged, ", "));
}

}  // namespace pt2kit
