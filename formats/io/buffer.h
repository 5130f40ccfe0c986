#pragma once

#include <memory>

#include "formats/io/bytes.h"

namespace pt2kit {

/// Uninitialized working memory, lent from a pool of the calling thread so that it stays mapped and in cache.
class Buffer {
 public:
  explicit Buffer(size_t size);
  Buffer(const Buffer&) = delete;
  Buffer& operator=(const Buffer&) = delete;
  ~Buffer();

  std::byte* data() const { return block_.memory.get(); }
  size_t size() const { return size_; }
  ByteSpan span() const { return {data(), size_}; }
  template <typename T>
  T* as() const {
    return reinterpret_cast<T*>(data());
  }

  struct Block {
    struct Free {
      void operator()(std::byte* bytes) const;
    };
    std::unique_ptr<std::byte, Free> memory;
    size_t capacity = 0;
  };

 private:
  Block block_;
  size_t size_;
};

}  // namespace pt2kit
