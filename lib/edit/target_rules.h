#pragma once

#include "formats/checkpoint/scales.h"
#include "formats/pt2/target.h"
#include "lib/edit/value_reader.h"

namespace pt2kit {

/// The name of a weight that the compiler inlined appears nowhere in the package, so it looks like a mistake.
constexpr std::string_view kInlinedAdvice =
    "AOTInductor writes scalars and vectors of up to 8 elements into the code, replaces folded and frozen weights, and "
    "keeps one name of a tie. To patch such a weight, compile with always_keep_tensor_constants=True and freezing off. "
    "--exclude NAME leaves it as it is.";

/// How a graph reads a table of bytes. Nothing but the graph shows it.
enum class TableKind : uint8_t { plain, rowwise_8_bit, rowwise_4_bit, table_batched };

std::unordered_map<std::string_view, TableKind> find_quantized_tables(const Model& model);

/// Refuses a cast that no value survives, or that would ignore the tensor's `scale`, if it has one.
void check_cast(DType from, DType to, const std::string& scale, std::string_view remedy = {});

/// Decides whether and how one source's values may become an archive's weights. Each check fails with the reason.
class TargetRules {
 public:
  explicit TargetRules(const Target& target);
  /// The same rules, knowing which scales a source holds.
  TargetRules for_source(const TensorSet& source) const;

  const TensorMeta& meta_of(WeightId id) const { return target_.at(id).meta; }
  /// Checks that a weight can be changed at all.
  void check_changeable(WeightId id) const;
  TableKind table_kind_of(WeightId id) const;
  /// Checks a cast to the weight's dtype, with any scale that it has in the target or in the source.
  void check_cast_to(WeightId id, DType from, const std::string& scale_in_source) const;
  /// Checks the cast, and that the values have `shape` once converted. `name` is the tensor's name in the source.
  ValueReader reader_for(WeightId id, const std::string& name, const NamedTensor& values, const Shape& shape) const;
  /// The same for a weight that is to be changed.
  ValueReader reader_for_change(WeightId id, const std::string& name, const NamedTensor& values,
                                const Shape& shape) const;

 private:
  struct ModelFacts {
    NameSet names;
    std::unordered_map<std::string_view, TableKind> tables;
  };

  const Target& target_;
  std::shared_ptr<const std::vector<ModelFacts>> models_;
  NameSet source_names_;
};

}  // namespace pt2kit
