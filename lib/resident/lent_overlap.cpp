#include "lib/resident/lent_overlap.h"

#include <algorithm>

#include "formats/tensor/partial.h"
#include "lib/open/loans.h"
#include "lib/open/location.h"

namespace pt2kit {
namespace {

Shape strides_of(const Slice& slice) {
  return slice.strides.empty() ? Layout::row_major(slice.shape).strides : slice.strides;
}

/// Whether a slice is the memory in which the loan has that box of the weight.
bool is_own_source(const Slice& slice, const Loan& loan) {
  const auto found = std::ranges::find(loan.set.tensors, slice.name, &NamedTensor::name);
  if (found == loan.set.tensors.end()) return true;  // The slice is another name of a tie, which is checked by its own.
  const Tensor box = found->tensor.box(slice.origin.empty() ? Shape(slice.shape.size()) : slice.origin, slice.shape);
  if (box.pieces.size() != 1 || is_partial(box)) return false;
  const Layout& lent = box.pieces[0].layout;
  const uintptr_t address = loan.addresses.at(box.pieces[0].bytes.get()) + bytes_of(lent.offset, box.dtype);
  return address == reinterpret_cast<uintptr_t>(slice.data) &&
         lent.same_view({slice.shape, strides_of(slice), lent.offset});
}

}  // namespace

void check_apart_from_loans(const Operation& operation, const std::vector<Slice>& slices, bool is_only_source) {
  Faults faults;
  for (const auto& [given, location] : operation.locations) {
    if (location == nullptr || !location->loan) continue;
    for (const Slice& slice : slices) {
      const uint64_t size = bytes_of(Layout{slice.shape, strides_of(slice)}.extent(),
                                     find_dtype(&DTypeInfo::name, slice.dtype).value_or(DType::uint8));
      if (size > 0 && location->loan->overlaps(slice.data, size) &&
          !(is_only_source && is_own_source(slice, *location->loan)))
        faults.add("{}: the memory for it overlaps a tensor of the source; pass a copy of that tensor", slice.name);
    }
  }
  faults.refuse_if_any("cannot attach these slices");
}

}  // namespace pt2kit
