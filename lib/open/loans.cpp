#include "lib/open/loans.h"

#include <pthread.h>
#include <algorithm>
#include <map>
#include <mutex>
#include "formats/support/fail.h"
#include "formats/support/job.h"
#include "formats/tensor/device.h"
#include "formats/tensor/partial.h"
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
    if (size > 0) loan_.addresses.emplace(bytes.get(), address);
    Tensor values = Tensor::view(*dtype, bytes, layout);
    if (view.whole_shape) return add_slice(view, std::move(values.pieces[0]), *dtype);
    if (!indices_.emplace(view.name, std::nullopt).second) fail_usage("the name appears twice");
    loan_.set.tensors.push_back({view.name, std::move(values)});
  }

  Loan finish() {
    for (const auto& [name, index] : indices_) {
      if (index) in_context(printable(name), [&, at = *index] { add_rest(loan_.set.tensors[at].tensor); });
    }
    return std::move(loan_);
  }

 private:
  void add_slice(const TensorView& view, Piece piece, DType dtype) {
    const auto [known, is_new] = indices_.emplace(view.name, loan_.set.tensors.size());
    const Shape whole = view.whole_shape.value_or(Shape());
    if (is_new) loan_.set.tensors.push_back({view.name, {dtype, whole, {}}});
    const std::optional<size_t> index = known->second;
    if (!index) fail_usage("the name appears twice");
    Tensor& tensor = loan_.set.tensors[*index].tensor;
    if (tensor.dtype != dtype || tensor.shape != whole) fail_usage("its slices differ in their dtype or whole shape");
    piece.origin = view.origin;
    if (piece.layout.count() > 0) tensor.pieces.push_back(std::move(piece));
  }

  /// Adds a piece for each region that other ranks hold. Tied names share those bytes as they share their own.
  void add_rest(Tensor& tensor) {
    std::vector<Region> held;
    for (const Piece& piece : tensor.pieces) held.push_back({piece.origin, piece.layout.shape});
    std::optional<std::vector<Region>> rest = uncovered_regions(tensor.shape, held);
    if (!rest) fail_usage("its slices overlap, or do not lie inside its shape {}", shape_text(tensor.shape));
    Bytes& elsewhere = elsewhere_[tensor.alias_key() + shape_text(tensor.shape)];
    if (!elsewhere || held.empty()) elsewhere = bytes_held_elsewhere(loan_.set.name, tensor.byte_count());
    if (tensor.count() == 0) tensor = Tensor::view(tensor.dtype, zero_bytes(0), Layout::row_major(tensor.shape));
    const Tensor absent = Tensor::view(tensor.dtype, elsewhere, Layout::row_major(tensor.shape));
    for (Region& region : *rest)
      tensor.pieces.push_back({elsewhere, absent.box(region.origin, region.shape).pieces[0].layout, region.origin});
  }

  std::shared_ptr<DeviceReader> reader_of(const std::string& name) {
    const Device device = parse_target_device(with_current_gpu(name));
    loan_.is_on_host &= device.is_cpu();
    return device.is_cpu() ? nullptr : lasting_reader(device.ordinal());
  }

  Loan loan_;
  /// The index in the set of each name that is given in slices.
  std::map<std::string, std::optional<size_t>> indices_;
  std::map<std::string, Bytes> elsewhere_;
  std::map<std::pair<uintptr_t, uint64_t>, Bytes> bytes_;
};

}  // namespace

bool Loan::overlaps(const void* memory, uint64_t size) const {
  const auto begin = reinterpret_cast<uintptr_t>(memory);
  return std::ranges::any_of(addresses, [&](const auto& lent) {
    return lent.second < begin + size && begin < lent.second + lent.first->size();
  });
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
