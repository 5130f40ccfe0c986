#pragma once

#include <functional>
#include <map>
#include "lib/edit/edit.h"
#include "lib/edit/target_rules.h"
#include "lib/match/name_matcher.h"
#include "lib/open/delta_file.h"

namespace pt2kit {

/// What a delta says of one name, before we know which weight that is.
struct Proposal {
  std::string name;
  Form form = Form::whole;
  DType dtype = DType::uint8;
  Shape shape;
  uint64_t elements = 0;
  /// Fails with the reason if the weight cannot take it.
  std::function<std::shared_ptr<const Edit>(const TargetRules&, WeightId)> make_edit;
  bool optional = false;                // No fault if nothing has this name.
  const NamedTensor* values = nullptr;  // Unless it is packed or a LoRA.
  const NamedTensor* ids = nullptr;
  const PackedTensor* packed = nullptr;
  const LoraPair* pair = nullptr;
};

/// Finds the proposals that do the same as another, as those for the names of a tie do.
class EqualProposals {
 public:
  void add(const Proposal& proposal);
  /// Null if none was added.
  const Proposal* find(const Proposal& proposal) const;

 private:
  std::multimap<std::string, const Proposal*> by_opening_;
};

/// It refers to `values`.
Proposal propose_whole(const NamedTensor& values);

/// The proposals refer to `delta`, but the edits that they make do not.
std::vector<Proposal> proposals_of(const DeltaFile& delta, const LogicalWeights& logical, const NameMatcher& matcher);

/// Whether a name ends as one half of `NAME.rows` or `NAME.indices` with `NAME.values`.
bool looks_like_half_of_pair(const std::string& name);

}  // namespace pt2kit
