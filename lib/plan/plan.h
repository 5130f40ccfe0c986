#pragma once

#include <map>
#include <set>
#include "formats/pt2/target.h"
#include "lib/open/delta_file.h"
#include "lib/plan/quantization.h"
#include "lib/plan/view_edit.h"
#include "pt2kit/changes.h"

namespace pt2kit {

/// What one source does to one weight.
struct Change {
  WeightId id;
  size_t step = 0;  // Changes of one step must agree, and a later step overrides an earlier one.
  std::shared_ptr<const Edit> edit;
  Form form = Form::whole;
  std::string source;       // The file.
  std::string source_name;  // The tensor's name there.
  DType from = DType::uint8;
  uint64_t elements = 0;
  std::unique_ptr<Outcome> outcome = std::make_unique<Outcome>();
  /// The table that the edit is of, if the weight is a buffer of several.
  std::optional<Layout> window = {};
  /// Shared by the changes to the parts of one quantized weight.
  std::shared_ptr<const Quantization> quantization = {};
};

/// Which of the values that the edits meet are refused.
struct ValuePolicy {
  bool saturate = false;
  bool refuse_nan = false;
  bool refuse_infinity = false;  // In a parameter.
  std::optional<double> max_change = {};
};

using StorageEdits = std::map<size_t, std::vector<ViewEdit>>;

/// All that a command does to some models of a target, checked as far as can be without reading a weight. Planners
/// add to it, a sink runs it, and `judge` then looks at what the edits met.
class Plan {
 public:
  /// `source` must outlive the plan, which never changes it.
  Plan(const Target& source, std::vector<size_t> chosen_models);

  const Target& source() const { return source_; }
  /// The weights and their homes as they will be. A new storage has zeros, and any other its present bytes.
  const Target& result() const { return reshaped_ ? *reshaped_ : source_; }
  /// The result, for a planner that fills, empties or moves weights. The first call copies the source.
  Target& reshape() { return reshaped_ ? *reshaped_ : reshaped_.emplace(source_); }

  /// The edits of each storage that is a home of a changed weight. A patched storage is listed even with none, so that
  /// no sink copies its entry.
  StorageEdits edits_by_storage(size_t before_step = SIZE_MAX) const;

  std::vector<size_t> models;
  /// The models that must come out as they went in. At first, all the others.
  std::vector<size_t> bystanders;
  std::vector<Change> changes;
  ValuePolicy policy;
  Notes notes;
  /// The result gets a version whatever the deltas name, so that theirs only show whether they follow each other.
  bool is_named_by_caller = false;
  /// The models in which a weight was filled, emptied or moved, so that their configs must be written anew.
  std::set<size_t> restructured;
  /// The weights that become placeholders.
  std::set<WeightId> emptied;
  /// Whether the result is an archive, whose graph can take these.
  bool may_change_graph = false;
  std::map<WeightId, GraphScale> graph_scales;
  /// Of each sharded table, by storage, the elements that this rank has.
  std::map<size_t, Range> held;
  /// New content for entries that hold no weights.
  std::map<std::string, Bytes> entries;
  ChangeReport report;

 private:
  const Target& source_;
  std::optional<Target> reshaped_;
};

}  // namespace pt2kit
