#pragma once

#include "lib/match/matcher.h"
#include "lib/match/suggestions.h"

namespace pt2kit {

/// What happens to a source's tensors that no weight takes.
enum class OnUnused : uint8_t {
  refuse_all,
  /// They are refused by a command that has `--ignore-unknown`. The refusal suggests that flag where it is safe.
  refuse_and_offer_flag,
  /// The user gave `--ignore-unknown`. A tensor is still refused if it may be meant for a weight that stays as it was.
  ignore,
  /// A checkpoint may hold more than the model needs, but only if it leaves no parameter as it was.
  ignore_if_complete,
};

/// Lists the unused tensors of `sources` in the report, and adds a fault for each that `policy` does not pass over.
/// `kept` are the weights that would stay as they were.
void check_unused(const Matcher& matcher, std::span<const MatchedSource* const> sources, std::vector<WeightId> kept,
                  OnUnused policy, Faults& faults, ChangeReport& report);

/// The names of `sources`, for `suggest_renames`.
SourceNames names_of(std::span<const MatchedSource* const> sources);

/// The name of a weight that the compiler inlined appears nowhere in the package, so it looks like a mistake.
constexpr std::string_view kInlinedAdvice =
    "AOTInductor writes scalars and vectors of up to 8 elements into the code, replaces folded and frozen weights, and "
    "keeps one name of a tie. To patch such a weight, compile with always_keep_tensor_constants=True and freezing off. "
    "If it has not changed since the package was compiled, --exclude NAME leaves it out.";

}  // namespace pt2kit
