#pragma once

#include <functional>
#include <map>
#include <set>
#include "formats/target/target.h"
#include "lib/edit/view_edit.h"
#include "lib/logical/logical_weights.h"
#include "lib/open/delta_file.h"
#include "lib/plan/quantization.h"
#include "pt2kit/changes.h"

namespace pt2kit {

/// What one source does to one weight.
struct Change {
  WeightId id;
  size_t pass = 0;  // Changes of one pass must agree, and a later pass overrides an earlier one.
  std::shared_ptr<const Edit> edit;
  Form form = Form::whole;
  std::string source;       // The file.
  std::string source_name;  // The tensor's name in the source.
  DType from = DType::uint8;
  uint64_t elements = 0;
  std::unique_ptr<Outcome> outcome = std::make_unique<Outcome>();
  /// The table that the edit is for, if the weight is a buffer of several tables.
  std::optional<Layout> window = {};
  /// The changes to the parts of one quantized weight share this record.
  std::shared_ptr<const Quantization> quantization = {};
  /// Whether the values are the target's own, such as xl weights that fill a placeholder.
  bool is_from_target = false;
  /// Whether the recorded version shows the weight to be the base of a packed delta, wherever the delta cannot.
  bool is_base_vouched_for = false;
};

/// Floats that a pass adds to a weight, for judging how much of them its dtype or its codes keep.
struct AdapterSum {
  WeightId id;  // A quantized weight is given by the id of its floats.
  size_t pass = 0;
  /// This edit adds the product to float32 values.
  std::shared_ptr<const Edit> exact;
  /// The tally of the edit that the sink runs. Null for a quantized weight.
  const Outcome* outcome = nullptr;
};

/// The files in a target's folder.
struct TargetFolder {
  std::vector<std::string> names = {};
  /// The files that hold or index the tensors of the target's models.
  std::set<std::string> weight_files = {};
  /// Opens a file, or gives null if the folder has none of that name.
  std::function<Bytes(const std::string&)> open = {};
  /// Tells whether the folder has a file of some name and content, without reading that file. It may be unset.
  std::function<bool(const std::string&, const ByteSource&)> has_same = {};
};

/// A question for the sum of the squares of some of a weight's present values.
struct OldSquares {
  WeightId id;
  std::span<const Range> ranges;
  std::optional<double> sum = {};
};

/// All that a command does to some models of a target, checked as far as possible without reading a weight. Planners
/// add to a plan, a sink runs it, and `judge` then looks at what the edits met.
class Plan {
 public:
  /// `source` must outlive the plan, which never changes it.
  Plan(const Target& source, std::vector<size_t> chosen_models);

  const Target& source() const { return source_; }
  /// The weights and their views as they will be. A new storage has zeros, and any other storage has its present bytes.
  const Target& result() const { return reshaped_ ? *reshaped_ : source_; }
  /// The result, for a planner that fills, empties or moves weights. The first call copies the source.
  Target& reshape() { return reshaped_ ? *reshaped_ : reshaped_.emplace(source_); }

  /// The meaning of the source's weights. It is found on first use, and every planner and check shares it.
  const LogicalWeights& logical() const {
    return logical_ ? *logical_ : *(logical_ = std::make_unique<LogicalWeights>(source_));
  }

  /// The edits of each storage that a changed weight views. A patched storage is listed even with no edits, so that no
  /// sink copies its entry.
  StorageEdits edits_by_storage(size_t before_pass = SIZE_MAX) const;

  std::vector<size_t> models;
  /// The models that must come out as they went in. At first these are all the models that the plan is not for.
  std::vector<size_t> bystanders;
  std::vector<Change> changes;
  std::vector<AdapterSum> adapter_sums;
  std::optional<double> max_change;
  /// If the change spans several versions and exceeds `max_change`, this function judges the versions one by one
  /// instead. It returns false if it cannot.
  std::function<bool()> judge_versions;
  /// Answers the questions for weights that lie on a GPU, without reading them back. It is unset for files.
  std::function<void(std::span<OldSquares>)> sum_old_squares;
  Provenance provenance;
  /// Whether the caller names the result's version. The deltas' versions then only show whether the deltas follow each
  /// other.
  bool is_named_by_caller = false;
  /// The version that the last source of such a plan names, if it names one.
  std::optional<std::string> version_of_sources;
  /// The models in which a weight was filled, emptied or moved, so that their configs must be written anew.
  std::set<size_t> restructured;
  /// The weights that become placeholders.
  std::set<WeightId> emptied;
  /// Whether the result is an archive, whose graph can take new scales.
  bool may_change_graph = false;
  std::map<WeightId, GraphScale> graph_scales;
  /// Lists the target's folder. This is unset, or gives nothing, if the target is only weights.
  std::function<std::optional<TargetFolder>()> list_folder;
  /// Whether a source that is no packed delta replaces every weight, so that the result is that source's model.
  bool takes_whole_model = false;
  /// The files of a checkpoint's folder that change, by name.
  std::map<std::string, FileChange> files;
  /// The files of a checkpoint's folder that its copy leaves out.
  std::set<Path> dropped_files;
  /// New content for entries that hold no weights.
  std::map<std::string, Bytes> entries;
  ChangeReport report;

 private:
  const Target& source_;
  std::optional<Target> reshaped_;
  mutable std::unique_ptr<const LogicalWeights> logical_;
};

}  // namespace pt2kit
