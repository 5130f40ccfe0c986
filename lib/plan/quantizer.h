#pragma once

#include "lib/plan/planned_values.h"
#include "lib/plan/quantization.h"
#include "lib/plan/source_edits.h"

namespace pt2kit {

/// Turns floats for a quantized weight into changes of its parts.
class Quantizer {
 public:
  using Entry = QuantizedIndex::Entry;

  Quantizer(Plan& plan, const LogicalWeights& logical, const std::string& recipe)
      : plan_(plan),
        logical_(logical),
        recipe_(chosen_recipe(recipe)),
        keeps_global_scales_(recipe == kKeepGlobalScale) {}

  /// Fails with the reason if the weight cannot take the item.
  void add(const Entry& entry, const SourceItem& item, const SourceEdits& edits, size_t pass);
  /// Gives the floats that some weights were encoded from, by the ids of their floats. The report can then say which of
  /// the changes to them kept their codes.
  void set_earlier_floats(std::map<WeightId, Tensor> floats) { earlier_floats_ = std::move(floats); }
  /// TorchRec's state dict has only the copy of each table that the graph does not read. This gives the table itself
  /// the bytes that the changes from `first` on give to such a copy.
  void follow_copies(size_t first);

 private:
  /// The new values of a weight's parts.
  struct Encoded {
    Codes codes;
    /// The rows that the values replace, if they are for some rows alone.
    std::optional<Tensor> row_ids = {};
    /// Otherwise, the bands that change. An empty optional means all bands.
    std::optional<std::vector<Range>> bands = {};
  };

  Encoded encode_change(const Entry& entry, const SourceItem& item, const std::shared_ptr<const Edit>& edit,
                        size_t pass, Quantization& quantization);
  PlannedValues& values_before(size_t pass);
  /// The scale that a weight shares in this pass, or null if it has none.
  std::shared_ptr<GlobalScale> global_scale_of(const Entry& entry, size_t pass);
  void set_graph_scale(const Entry& entry, const Codes& codes);
  static std::shared_ptr<const Edit> edit_of(const QuantizedWeight& weight, const QuantizedPart& part,
                                             const Encoded& encoded);

  Plan& plan_;
  const LogicalWeights& logical_;
  std::optional<Recipe> recipe_;
  bool keeps_global_scales_;
  std::map<std::pair<size_t, const Entry*>, std::shared_ptr<GlobalScale>> global_scales_;  // The key has the pass.
  std::map<WeightId, Tensor> earlier_floats_;
  std::map<size_t, PlannedValues> planned_;  // The planned values before each pass.
};

}  // namespace pt2kit
