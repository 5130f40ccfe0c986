#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace pt2kit {

/// A refusal that `--allow NAME` lifts, for a user who knows more than the files show. pt2-checks(7) lists them.
enum class Check : uint8_t {
  adapter_beside,
  adapter_setting,
  calibration,
  config,
  erased_adapter,
  extra_state,
  folded_norm,
  folded_scalar,
  missing_weights,
  old_scales,
  other_copies,
  plain_rounding,
  repeated_adapter,
  second_adapter,
  shard_copies,
  split_views,
  transformed,
  unknown_base,
  unread,
  unused_tensors,
};

/// The word that `--allow` takes.
std::string_view name_of(Check check);

/// The sentence of a refusal that says when `--allow` is right.
std::string allow_advice(Check check);

/// Fails if a word names no check.
void validate_check_names(const std::vector<std::string>& names);

/// A reason why reading a source as it is may give the wrong model. A command that only describes the source lists its
/// doubts, and any other command refuses the source.
struct Doubt {
  Check check;
  std::string problem;
  std::string remedy;
};

}  // namespace pt2kit
