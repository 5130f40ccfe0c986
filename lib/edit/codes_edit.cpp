#include "lib/edit/codes_edit.h"

#include <algorithm>

namespace pt2kit {

void CodesEdit::apply(Range range, std::byte* values, EditTally& tally) const {
  if (!ranges_) return values_.read(range, values, tally);
  for (auto own = std::ranges::upper_bound(*ranges_, range.first, {}, &Range::end);
       own != ranges_->end() && own->first < range.end(); ++own) {
    const Range part = intersect(*own, range);
    values_.read(part, values + bytes_of(part.first - range.first, values_.dtype), tally);
  }
}

}  // namespace pt2kit
