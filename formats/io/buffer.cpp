#include "formats/io/buffer.h"

#include <array>
#include <new>
#include "formats/support/per_thread.h"

namespace pt2kit {
namespace {

constexpr std::align_val_t kCacheLine{64};
constexpr size_t kLargestPooled = size_t{16} << 20;

// Buffers nest like calls, so each depth has a block of its own.
struct BufferPool {
  std::array<Buffer::Block, 12> blocks;
  size_t depth = 0;
};

}  // namespace

void Buffer::Block::Free::operator()(std::byte* bytes) const { ::operator delete(bytes, kCacheLine); }

Buffer::Buffer(size_t size) : size_(size) {
  auto& pool = per_thread<BufferPool>();
  if (pool.depth < pool.blocks.size()) block_ = std::move(pool.blocks[pool.depth]);
  if (!block_.memory || block_.capacity < size) {
    block_.memory.reset();
    block_.memory.reset(static_cast<std::byte*>(::operator new(size, kCacheLine)));
    block_.capacity = size;
  }
  ++pool.depth;
}

Buffer::~Buffer() {  // NOLINT(bugprone-exception-escape): the constructor has made the pool.
  auto& pool = per_thread<BufferPool>();
  if (--pool.depth < pool.blocks.size() && block_.capacity <= kLargestPooled)
    pool.blocks[pool.depth] = std::move(block_);
}

}  // namespace pt2kit
