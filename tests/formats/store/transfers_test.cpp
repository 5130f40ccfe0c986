#include "formats/store/transfers.h"
#include "formats/support/fail.h"
#include "tests/support/check.h"
#include "tests/support/files.h"

namespace pt2kit::test {
namespace {

class CountedBytes final : public ByteSource {
 public:
  explicit CountedBytes(uint64_t size) : ByteSource("counted", size) {}

  static std::string content(uint64_t offset, uint64_t size) {
    std::string text(size, '\0');
    for (uint64_t at = round_up<uint64_t>(offset, 997); at < offset + size; at += 997)
      text[at - offset] = static_cast<char>(at / 997 % 255 + 1);
    return text;
  }

  mutable std::atomic<uint64_t> fetched = 0;
  mutable std::atomic<bool> left_pages = false;
  uint64_t fails_from = UINT64_MAX;

 private:
  void read_within(uint64_t offset, ByteSpan out) const override {
    if (offset + out.size() > fails_from) fail_io("unreachable");
    if (offset % 4096 != 0 || (out.size() % 4096 != 0 && offset + out.size() != size())) left_pages = true;
    fetched += out.size();
    std::memcpy(out.data(), content(offset, out.size()).data(), out.size());
  }
};

struct CachedSource {
  CachedSource() = default;
  CachedSource(const CachedSource&) = delete;
  CachedSource& operator=(const CachedSource&) = delete;
  ~CachedSource() { transfers->close(); }

  Job job{{.threads = 3}};
  std::shared_ptr<Transfers> transfers = std::make_shared<Transfers>(job);
  std::shared_ptr<CountedBytes> slow = std::make_shared<CountedBytes>(100'000'123);
  Bytes cached = transfers->cached(slow, 4096, false);
};

TEST_SUITE("threads") {
  TEST_CASE_FIXTURE(CachedSource, "reads in any order give the source's bytes, and fetch only whole pages") {
    std::atomic<int> wrong = 0;
    job.for_each(200, [&](size_t seed) {
      Random random(seed);
      const auto size = static_cast<uint64_t>(pick(random, 1, seed % 10 == 0 ? 6'000'000 : 9000));
      const uint64_t offset = seed == 0 ? slow->size() - size : random() % (slow->size() - size);
      if (cached->read_string(offset, size) != CountedBytes::content(offset, size)) ++wrong;
    });
    CHECK(wrong == 0);
    CHECK_FALSE(slow->left_pages);
  }

  TEST_CASE_FIXTURE(CachedSource, "a stream longer than the cache is fetched once, and a small read fetches a page") {
    cached->read_string(50'000'000, 10);
    CHECK(slow->fetched == 4096);
    for (uint64_t at = 0; at < 100'000'000; at += 500'000) cached->read_string(at, 500'000);
    CHECK(slow->fetched <= slow->size() + 4096);
  }

  TEST_CASE("many threads that read one stream fetch it once") {
    const Job job({.threads = 48});
    const auto transfers = std::make_shared<Transfers>(job);
    const auto slow = std::make_shared<CountedBytes>(200 << 20);
    const Bytes cached = transfers->cached(slow, 1 << 20, true);
    job.for_each(100, [&](size_t tile) {
      for (uint64_t at = 0; at < 2 << 20; at += 128 << 10, std::this_thread::yield())
        cached->read_string((tile << 21) + at, 128 << 10);
    });
    transfers->close();
    CHECK(slow->fetched < slow->size() * 5 / 4);
  }

  TEST_CASE_FIXTURE(CachedSource, "a failure ahead of the reader counts only once it gets there") {
    slow->fails_from = 30'000'000;
    for (uint64_t at = 0; at < 24'000'000; at += 1'000'000) cached->read_string(at, 1'000'000);
    CHECK_FAILS_AS(cached->read_string(30'000'000, 1), io, "unreachable");
  }
}

}  // namespace
}  // namespace pt2kit::test
