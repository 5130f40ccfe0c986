#include "lib/plan/target_rules.h"

#include "formats/numeric/cast.h"
#include "formats/support/fail.h"

namespace pt2kit {

void check_cast(DType from, DType to, const std::string& scale, std::string_view remedy) {
  if (!can_cast(from, to))
    refuse("expected {}, found {}; complex values and pairs of four bits are never cast", name_of(to), name_of(from));
  if (!scale.empty() && cast_needs_scale(from, to))
    refuse("casting {} to {} would ignore its scale {}{}", name_of(from), name_of(to), scale, remedy);
}

std::string TargetRules::why_unchangeable(WeightId id) const {
  const Weight& weight = logical_.target().at(id);
  if (!weight.meta.opaque.empty()) return fmt::format("it is {}, so its values cannot be replaced", weight.meta.opaque);
  if (weight.takers == Weight::Takers::graph_only)
    return "the compiled code does not take it as a weight, and would keep its old values: it was inlined, folded or "
           "frozen. Compile with always_keep_tensor_constants=True and freezing off";
  if (logical_.has_frozen_code(id.model))
    return "the package has frozen constants, and one that was made from it would go stale; compile with freezing off";
  return {};
}

void TargetRules::check_cast_to(WeightId id, DType from) const {
  const DType to = meta_of(id).dtype;
  if (const auto* holder = logical_.quantized().holder_of(id);
      holder != nullptr && is_floating(from) && from != to && could_be_codes(to)) {
    refuse("it is a part of {} ({}); give floats under that name, or values that are already {}", holder->weight->name,
           holder->weight->scheme, name_of(to));
  }
  if (!cast_needs_scale(from, to)) return check_cast(from, to, {});
  check_cast(from, to, logical_.scale_of(id),
             fmt::format(" in the archive; give it values that are already {}", name_of(to)));
}

void TargetRules::check_source_scale(WeightId id, const NamedTensor& values) const {
  const DType from = values.tensor.dtype;
  const DType to = meta_of(id).dtype;
  if (scales_ == nullptr) return;
  if (cast_needs_scale(from, to)) {
    check_cast(from, to, scales_->scale_of(values),
               fmt::format(" in the source; give it values that are already {}", name_of(to)));
  } else if (const std::string scale = from == to && is_narrow(from) ? scales_->dropped_scale_of(values) : "";
             !scale.empty()) {
    const std::string own = logical_.scale_of(id);
    // Bytes are often masks or ids, with unrelated floats beside them.
    if (own.empty() && !is_floating(from) && scale.find("scale") == std::string::npos &&
        scales_->named_scale_of(values).empty())
      return;
    refuse("its scale {} in the source would be left behind, and {}", scale,
           own.empty() ? "the archive has none for it"
                       : fmt::format("the archive's scale {} would not fit the new codes", own));
  }
}

ValueReader TargetRules::reader_for(WeightId id, const NamedTensor& values, const Shape& shape) const {
  const Weight& weight = logical_.target().at(id);
  if (!values.unreadable.empty()) refuse("its source {} is {}", values.name, values.unreadable);
  const Tensor& source = values.tensor;
  ValueReader reader{source, weight.meta.dtype};
  check_source_scale(id, values);
  check_cast_to(id, source.dtype);
  if (source.shape != shape) refuse("expected shape {}, found {}", shape_text(shape), shape_text(source.shape));
  return reader;
}

}  // namespace pt2kit
