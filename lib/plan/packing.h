#pragma once

#include <set>
#include "formats/packed/packed_delta.h"
#include "lib/edit/edit.h"
#include "lib/edit/value_reader.h"
#include "lib/match/tensor_pairs.h"
#include "lib/open/source.h"
#include "lib/plan/quantization.h"
#include "pt2kit/make_delta.h"

namespace pt2kit {

/// The tensors of a packed delta that is being made.
struct Packing {
  /// A tensor on both sides, each read in the dtype that the delta is for.
  struct Subject {
    ValueReader before;
    ValueReader after;
    EditTally before_tally = {};
    EditTally after_tally = {};
    bool is_cache = false;
  };

  /// A weight of the target that both sides were encoded for.
  struct Quantized {
    Quantization before;
    Quantization after;
    DType from;
  };

  /// A name that is tied to an earlier one on both sides is only listed with that one.
  void add(const std::string& name, Subject subject);
  /// The tensors that the delta lists, once they are packed. A server's cache holds anything, so it is no part of the
  /// base.
  std::vector<PackedTensor> listed_tensors() const;

  std::vector<PackedTensor> tensors;
  std::vector<Subject> subjects;  // Of each of `tensors`.
  std::unordered_map<std::string, std::vector<size_t>> by_old_values;
  std::vector<Quantized> quantized;
  std::set<std::string> names;
  uint64_t weight_bytes = 0;
  bool old_ties_bind = false;  // Whether the old side is the archive that the delta is for.
  std::vector<std::string> warnings;
};

/// Maps and pairs the two sides, and refuses whatever differs and a delta cannot carry. That includes `graph_changes`.
Packing plan_packing(Operation& operation, Source& before, Source& after, const std::vector<std::string>& graph_changes,
                     const MakeDeltaOptions& options);

/// Call once the delta is written. Refuses what its casts could not carry over, and a tie that it would break.
void judge(Packing& packing, bool saturate);

/// And then this says what quantizing did to the new side.
std::vector<TensorChange> quantized_changes(const Packing& packing);

}  // namespace pt2kit
