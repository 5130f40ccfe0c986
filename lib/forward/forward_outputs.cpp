#include "lib/forward/forward_outputs.h"

#include <cmath>

#include "formats/numeric/cast.h"
#include "formats/support/text.h"
#include "lib/fill/inputs.h"
#include "lib/sink/safetensors_output.h"

namespace pt2kit {
namespace {

/// Describes how two tensors differ, or returns "" if they agree. Integers and bools must be equal.
std::string difference(const HostTensor& found, const Tensor& expected, const ForwardOptions& options) {
  if (found.dtype != expected.dtype || found.shape != expected.shape) {
    return fmt::format("is {} {}, and {} {} was expected", name_of(found.dtype), shape_text(found.shape),
                       name_of(expected.dtype), shape_text(expected.shape));
  }
  std::string wanted(found.data.size(), '\0');
  expected.read({0, expected.count()}, as_writable(wanted).data());
  const NumberFormat format = info(component_of(found.dtype)).format;
  uint64_t wrong = 0;
  double largest = 0;
  for (size_t i = 0; i < wanted.size() / format.bytes; ++i) {
    const uint64_t found_bits = load_element(as_bytes(found.data).data(), i, format.bytes);
    const uint64_t wanted_bits = load_element(as_bytes(wanted).data(), i, format.bytes);
    const double reference = to_double(wanted_bits, format);
    const double error = std::abs(to_double(found_bits, format) - reference);
    if (found_bits == wanted_bits ||
        (is_float_format(format) && std::isfinite(error) && error <= options.atol + options.rtol * std::abs(reference)))
      continue;
    ++wrong;
    largest = std::max(largest, error);
  }
  return wrong == 0 ? ""
                    : fmt::format("differs from {} in {}, by up to {:.3g}", options.expect_outputs.string(),
                                  counted(wrong, "value"), largest);
}

}  // namespace

void compare_with_expected(const std::vector<HostTensor>& outputs, const ForwardOptions& options,
                           std::vector<std::string>& failures) {
  if (options.expect_outputs.empty()) return;
  const std::vector<Tensor> expected = read_numbered_tensors(open_bytes(options.expect_outputs));
  if (expected.size() != outputs.size())
    failures.push_back(fmt::format("the model gives {}, and {} holds {}", counted(outputs.size(), "output"),
                                   options.expect_outputs.string(), expected.size()));
  for (size_t i = 0; i < std::min(outputs.size(), expected.size()); ++i) {
    if (const std::string text = difference(outputs[i], expected[i], options); !text.empty())
      failures.push_back(fmt::format("output {} {}", i, text));
  }
}

void save_outputs(const std::vector<HostTensor>& outputs, const OutputFile& file, Job& job) {
  std::vector<OutputTensor> tensors;
  for (const HostTensor& output : outputs)
    tensors.push_back({std::to_string(tensors.size()), output.tensor(), output.dtype});

  write_safetensors(file, tensors, {}, job);
}

}  // namespace pt2kit
