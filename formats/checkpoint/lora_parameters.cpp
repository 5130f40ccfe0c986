#include "formats/checkpoint/lora_parameters.h"

#include <algorithm>
#include <array>

#include "formats/support/text.h"

namespace pt2kit {
namespace {

constexpr std::string_view kWrapperPart = ".base_layer";
/// PEFT wraps a module's parameters in the order of their definition, which is this in every model of transformers.
constexpr std::array<std::string_view, 4> kExpertOrder = {"gate_up_proj", "gate_proj", "up_proj", "down_proj"};

bool is_from_at_least(const Json& config, const std::vector<int64_t>& least) {
  const Json& text = member_or_null(config, "peft_version");
  std::vector<int64_t> version;
  for (const std::string_view part : split(text.is_string() ? std::string_view(to_text(text)) : "", '.')) {
    if (const std::optional<int64_t> number = parse_integer(part)) version.push_back(*number);
  }
  return version >= least;
}

}  // namespace

TargetParameters::TargetParameters(const Json& config) {
  if (is_from_at_least(config, {0, 19, 1})) stack_ = LoraPair::Stack::as_class_says;
  if (!is_set(config, "target_parameters")) return;
  for (const Json& name : to_array(config.at("target_parameters"))) names_.push_back(to_text(name));
}

std::string TargetParameters::parameter_of(const std::string& module, size_t wrappers, bool is_plain) const {
  const std::string owner = wrapped_module(module);
  std::set<std::string_view> leaves;
  for (const std::string& name : names_) {
    // A bare name such as `down_proj` fits every module, and says nothing of one that has a plain layer's factors.
    const bool is_bare = parent_module(name).empty();
    if (is_bare ? !is_plain || wrappers > 1 : ("." + owner).ends_with(fmt::format(".{}", parent_module(name))))
      leaves.insert(leaf_name(name));
  }
  if (leaves.empty()) return {};
  std::vector<std::string_view> in_order;
  std::ranges::copy_if(kExpertOrder, std::back_inserter(in_order), [&](auto leaf) { return leaves.contains(leaf); });
  if (leaves.size() == 1) in_order = {*leaves.begin()};
  const size_t depth = (module.size() - owner.size()) / kWrapperPart.size();
  if (in_order.size() != wrappers || leaves.size() != wrappers || depth >= wrappers)
    refuse(
        "{}: target_parameters does not show which parameter each pair of factors is for; merge the adapter with PEFT",
        printable(owner));
  return fmt::format("{}.{}", owner, in_order[wrappers - 1 - depth]);
}

// A has the experts one after another, and B has them interleaved.
void TargetParameters::unfold(LoraPair& pair, int64_t rank) const {
  const bool is_stack = pair.a.shape.size() == 2 && pair.b.shape.size() == 2 && rank > 0 && pair.a.shape[0] > rank &&
                        pair.a.shape[0] % rank == 0 && pair.b.shape[1] == pair.a.shape[0];
  if (!is_stack) return;
  const int64_t experts = pair.a.shape[0] / rank;
  const auto& [a_shape, a_strides, a_offset] = pair.a.pieces.at(0).layout;
  const auto& [b_shape, b_strides, b_offset] = pair.b.pieces.at(0).layout;
  const Layout a{{experts, rank, a_shape[1]}, {rank * a_strides[0], a_strides[0], a_strides[1]}, a_offset};
  const Layout b{{experts, b_shape[0], rank}, {b_strides[1], b_strides[0], experts * b_strides[1]}, b_offset};
  pair.a = Tensor::view(pair.a.dtype, pair.a.pieces[0].bytes, a);
  pair.b = Tensor::view(pair.b.dtype, pair.b.pieces[0].bytes, b);
  pair.stack = stack_;
}

std::string wrapped_module(std::string module) {
  while (module.ends_with(kWrapperPart)) module.resize(module.size() - kWrapperPart.size());
  return module;
}

}  // namespace pt2kit
