#include "activation_error.h"

#include <ATen/ops/dot.h>
#include <ATen/ops/view_as_real.h>
#include <cmath>

namespace pt2kit::plugin {
namespace {

constexpr double kLowestHalf = -65504;

/// Flattens a tensor, in a dtype that holds every value of the tensor's own dtype.
at::Tensor as_vector(const at::Tensor& tensor, c10::Device device) {
  at::Tensor real = tensor.is_quantized()             ? tensor.dequantize()
                    : tensor.layout() != at::kStrided ? tensor.to_dense()
                                                      : tensor;
  if (real.is_complex()) real = at::view_as_real(real.resolve_conj());
  return real.to(device, real.element_size() == sizeof(double) ? at::kDouble : at::kFloat).reshape(-1);
}

double squared_norm(const at::Tensor& vector) { return at::dot(vector, vector).item<double>(); }

/// A mask is the lowest number of its dtype, give or take what was added to it.
double mask_level(c10::ScalarType type) {
  return type == at::kHalf ? 0.99 * kLowestHalf : 0.99 * std::numeric_limits<float>::lowest();
}

double careful_error(const at::Tensor& found, double found_mask, const at::Tensor& reference, double reference_mask) {
  const at::Tensor ignored = found.le(found_mask)
                                 .logical_and(reference.le(reference_mask))
                                 .logical_or(found.isinf().logical_and(found.eq(reference)))
                                 .logical_or(found.isnan().logical_and(reference.isnan()));
  const double squares = squared_norm(found.sub(reference).masked_fill(ignored, 0));
  return squares == 0 ? 0 : std::sqrt(squares / squared_norm(reference.masked_fill(ignored, 0)));
}

}  // namespace

double activation_error(const at::Tensor& found, const at::Tensor& reference) {
  if (found.numel() == 0) return 0;
  if (c10::isIntegralType(found.scalar_type(), true) && c10::isIntegralType(reference.scalar_type(), true))
    return found.ne(reference.to(found.device())).sum().item<double>() / static_cast<double>(found.numel());
  const at::Tensor values = as_vector(found, found.device());
  const at::Tensor exact = as_vector(reference, found.device());
  if (values.numel() != exact.numel()) return std::numeric_limits<double>::infinity();
  constexpr double kLeastSquares = 1e-20;  // Below this sum, float32 loses the squares of the errors.
  const double norm = squared_norm(exact);
  const double squares = squared_norm(values.sub(exact));
  const bool may_be_masked =
      norm >= 0.9 * kLowestHalf * kLowestHalf && exact.min().item<double>() <= mask_level(reference.scalar_type());
  if (std::isfinite(norm + squares) && norm > kLeastSquares && !may_be_masked) return std::sqrt(squares / norm);
  return careful_error(values.to(at::kDouble), mask_level(found.scalar_type()), exact.to(at::kDouble),
                       mask_level(reference.scalar_type()));
}

double worse_error(double a, double b) { return std::isnan(a) || a > b ? a : b; }

}  // namespace pt2kit::plugin
