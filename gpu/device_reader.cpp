#include "gpu/device_reader.h"

#include <map>

#include "formats/support/after_fork.h"
#include "formats/support/job.h"

namespace pt2kit {
namespace {

struct LastingReaders {
  std::mutex mutex;
  std::map<int, std::shared_ptr<DeviceReader>> by_gpu;
  /// A forked child cannot use its parent's streams or free them, so it abandons them.
  AfterFork after_fork{[this] {
    std::construct_at(&mutex);
    std::construct_at(&by_gpu);
  }};
};

}  // namespace

DeviceReader::DeviceReader(std::shared_ptr<Accelerator> accelerator, size_t streams)
    : accelerator_(std::move(accelerator)), streams_(*accelerator_, streams, DeviceStream::kLargestDownload) {}

void DeviceReader::with_stream(const std::function<void(DeviceStream&)>& work) {
  const std::shared_ptr<DeviceStream> stream = streams_.borrow();
  try {
    work(*stream);
  } catch (...) {
    stream->abandon();
    throw;
  }
}

void DeviceReader::read(const std::byte* from, ByteSpan out) {
  with_stream([&](DeviceStream& stream) { stream.read(from, out); });
}

void DeviceReader::download(std::span<Download> parts, const std::function<void()>& use) {
  with_stream([&](DeviceStream& stream) {
    stream.download(parts);
    use();
  });
}

// The readers are never destroyed, since CUDA may have shut down before static objects are.
std::shared_ptr<DeviceReader> lasting_reader(int index) {
  static auto* const readers = new LastingReaders;
  const std::lock_guard lock(readers->mutex);
  std::shared_ptr<DeviceReader>& reader = readers->by_gpu[index];
  // A thread holds its stream while it uses the values, and more threads than this cannot outrun the bus.
  if (!reader) reader = std::make_shared<DeviceReader>(open_cuda(index), std::clamp(Job().threads(), 2U, 16U));
  return reader;
}

}  // namespace pt2kit
