#include "lib/open/loans.h"

#include <pthread.h>
#include <algorithm>
#include <map>
#include <mutex>
#include <set>
#include "formats/support/fail.h"
#include "formats/support/job.h"
#include "formats/tensor/device.h"
#include "gpu/memory_bytes.h"
#include "pt2kit/lent_tensors.h"

namespace pt2kit {
namespace {

struct Loans {
  std::mutex mutex;  // The mutex is held across a fork, so that the child finds the map whole.
  std::map<std::string, std::shared_ptr<const Loan>> by_path;
  uint64_t count = 0;
};

// The registry is never destroyed, since a loan may end during exit.
Loans& loans() {
  static Loans* const all = [] {
    auto* made = new Loans;
    const auto unlock = [] { loans().mutex.unlock(); };
    if (pthread_atfork([] { loans().mutex.lock(); }, unlock, unlock) != 0) throw std::bad_alloc();
    return made;
  }();
  return *all;
}

class Lender {
 public:
  explicit Lender(std::string name) : loan_{.set = {std::move(name), {}}} {}

  void add(const TensorView& view) {
    if (view.dtype == "object") return loan_.set.non_tensors.push_back(view.name);
    const auto dtype = find_dtype(&DTypeInfo::name, view.dtype);
    if (!dtype) fail_invalid("its dtype {} is not one that pt2kit knows", printable(view.dtype));
    if (!names_.insert(view.name).second) fail_usage("the name appears twice");
    if (std::ranges::any_of(view.strides, [](int64_t stride) { return stride < 0; }))
      fail_invalid("a stride is negative; pass a contiguous copy");
    const Layout layout = view.strides.empty() ? Layout::row_major(view.shape) : Layout{view.shape, view.strides};
    const uint64_t size = checked_multiply(static_cast<uint64_t>(layout.extent()), size_of(*dtype));
    if (view.data == nullptr && size > 0) fail_usage("it has no data");
    const auto address = reinterpret_cast<uintptr_t>(view.data);
    // Tied names share their bytes, which is how a tie is known.
    Bytes& bytes = bytes_[{address, size}];
    if (!bytes || size == 0)
      bytes = bytes_in_memory(loan_.set.name, reader_of(view.device),
                              borrowed(static_cast<const std::byte*>(view.data)), size);
    loan_.spans.emplace_back(address, address + size);
    loan_.set.tensors.push_back({view.name, Tensor::view(*dtype, bytes, layout)});
  }

  Loan finish() { return std::move(loan_); }

 private:
  std::shared_ptr<DeviceReader> reader_of(const std::string& name) {
    const Device device = parse_target_device(with_current_gpu(name));
    loan_.is_on_host &= device.is_cpu();
    return device.is_cpu() ? nullptr : lasting_reader(device.ordinal());
  }

  Loan loan_;
  std::set<std::string> names_;
  std::map<std::pair<uintptr_t, uint64_t>, Bytes> bytes_;
};

}  // namespace

bool Loan::overlaps(const void* memory, uint64_t size) const {
  const auto begin = reinterpret_cast<uintptr_t>(memory);
  return std::ranges::any_of(spans, [&](const auto& span) { return span.first < begin + size && begin < span.second; });
}

std::shared_ptr<const Loan> find_loan(const Path& path) {
  if (!path.native().starts_with('<')) return nullptr;
  const std::lock_guard lock(loans().mutex);
  const auto found = loans().by_path.find(path.native());
  return found == loans().by_path.end() ? nullptr : found->second;
}

LentTensors::LentTensors(const std::vector<TensorView>& tensors) {
  with_error_kinds([&] {
    check_tensor_count(tensors.size());
    std::unique_lock lock(loans().mutex);
    path_ = fmt::format("<state dict {}>", ++loans().count);
    lock.unlock();
    Lender lender(path_.string());
    for (const TensorView& view : tensors) in_context(printable(view.name), [&] { lender.add(view); });
    const auto loan = std::make_shared<const Loan>(lender.finish());
    lock.lock();
    loans().by_path.emplace(path_.native(), loan);
  });
}

LentTensors::~LentTensors() {
  std::unique_lock lock(loans().mutex);
  const auto loan = loans().by_path.extract(path_.native());
  lock.unlock();  // Freeing a large set takes a while.
}

}  // namespace pt2kit
