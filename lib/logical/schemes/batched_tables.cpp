#include <algorithm>
#include "formats/io/json.h"
#include "formats/quantized/row_codec.h"
#include "formats/support/fail.h"
#include "formats/support/text.h"
#include "lib/logical/scales.h"
#include "lib/logical/schemes/stored_model.h"

namespace pt2kit {
namespace {

using Item = StoredModel::Item;

/// FBGEMM's `EmbeddingLocation`, for tables that lie in the second buffer.
constexpr int64_t kManaged = 1;
constexpr int64_t kManagedAndCached = 2;
/// Tables are padded to a multiple of this size.
constexpr int64_t kTableAlignment = 128;

struct BatchedTable {
  int64_t placement = 0;
  int64_t offset = 0;
  int64_t rows = 0;
  int64_t type = 0;  // FBGEMM's `SparseType`.
  int64_t columns = 0;

  bool operator==(const BatchedTable&) const = default;
  bool is_managed() const { return placement == kManaged || placement == kManagedAndCached; }
  /// The bits of a code. This is 0 for FP8 and any newer type.
  int64_t bits() const { return type >= 0 && type <= 4 ? 32 >> type : 0; }
};

/// One call of FBGEMM's lookup.
class BatchedLookup {
 public:
  BatchedLookup(const StoredModel& model, const Node& node, const Item* row_counts) : model_(model), node_(node) {
    const Item* offsets = model.behind(node, "weights_offsets");
    // A module that is not registered leaves its tensors to the caller, under made-up names.
    is_lifted_ = offsets == nullptr || leaf_name(offsets->name) != "weights_offsets";
    module_ = is_lifted_ ? node.module : parent_module(offsets->name);
    const Json alignment = literal_of(node, "row_alignment");
    alignment_ = alignment.is_number_integer() ? std::clamp<int64_t>(to_integer(alignment), 1, INT32_MAX) : 1;
    read_tables(is_lifted_ ? row_counts : model.find(name_in(module_, "rows_per_table")));
    if (!do_tables_fit()) tables_.clear();
  }

  std::string_view module() const { return module_; }

  /// Tables are numbered on from `number`.
  void add_to(std::vector<QuantizedWeight>& found, size_t& number, bool is_pruned) const {
    const Item* remapping = model_.find(name_in(module_, "index_remappings_array"));
    is_pruned |= remapping != nullptr && remapping->count() > 0;
    for (const BatchedTable& table : tables_) {
      QuantizedWeight& weight =
          found.emplace_back(weight_of(table, name_in(module_, fmt::format("tables.{}.weight", number++))));
      if (table.placement == kManagedAndCached)
        weight.refusal = "FBGEMM keeps some of its rows in a cache, which would go stale";
      if (is_pruned) weight.refusal = "it is a pruned table, whose rows are not the trainer's";
      if (&table == tables_.data()) weight.accessories = accessories();
    }
    for (const bool is_managed : {false, true}) {
      const Item* buffer = buffer_of(is_managed);
      if (tables_.empty() && buffer != nullptr && buffer->count() > 0)
        found.push_back(
            unknown_weight(buffer->name, "an FBGEMM table-batched buffer whose tables cannot be made out", {buffer}));
    }
  }

 private:
  const Item* buffer_of(bool is_managed) const {
    return model_.behind(node_, is_managed ? "uvm_weights" : "dev_weights");
  }

  RowScheme scheme_of(const BatchedTable& table) const {
    // A row of FP8 is one byte for each value, and nothing else.
    return table.bits() == 0
               ? RowScheme{.columns = divide_up<int64_t>(table.columns, 2), .bits = 16, .alignment = alignment_}
               : RowScheme{.columns = table.columns, .bits = table.bits(), .alignment = alignment_};
  }

  /// FBGEMM lists the tables by feature, and several features may read one table.
  void read_tables(const Item* row_counts) {
    constexpr int64_t kMostFeatures = 1 << 20;
    const auto integers = [](const Item* item) {
      std::vector<int64_t> values;
      for (const double value : item != nullptr && !is_floating(item->dtype())
                                    ? numbers_of(item->stored->tensor, kMostFeatures)
                                    : std::vector<double>())
        values.push_back(static_cast<int64_t>(std::clamp(value, -1.0, 0x1p53)));
      return values;
    };
    const auto placements = integers(model_.behind(node_, "weights_placements"));
    const auto offsets = integers(model_.behind(node_, "weights_offsets"));
    const auto types = integers(model_.behind(node_, "weights_tys"));
    const auto starts = integers(model_.behind(node_, "D_offsets"));
    const auto rows = integers(row_counts);
    const size_t count = offsets.size();
    if (placements.size() != count || types.size() != count || rows.size() != count || starts.size() != count + 1)
      return;
    std::set<std::tuple<bool, int64_t, int64_t>> seen;
    for (size_t i = 0; i < count; ++i) {
      const BatchedTable table{.placement = placements[i],
                               .offset = offsets[i],
                               .rows = rows[i],
                               .type = types[i],
                               .columns = starts[i + 1] - starts[i]};
      if (seen.emplace(table.is_managed(), table.offset, table.rows).second) tables_.push_back(table);
    }
    if (std::ranges::all_of(tables_,
                            [&](const BatchedTable& table) { return table.is_managed() == tables_[0].is_managed(); }))
      std::ranges::sort(tables_, {}, [](const BatchedTable& table) { return std::pair(table.offset, table.rows); });
  }

  /// Each table must begin where the last one ends. That would not hold if the size of a row were wrong.
  bool do_tables_fit() const {
    std::array<int64_t, 2> ends{};
    for (const BatchedTable& table : tables_) {
      const Item* buffer = buffer_of(table.is_managed());
      int64_t& end = ends[table.is_managed() ? 1 : 0];
      if (buffer == nullptr || buffer->dtype() != DType::uint8 || buffer->shape().size() != 1 || table.rows < 0 ||
          table.columns <= 0 || (table.offset != end && table.offset != round_up(end, kTableAlignment)))
        return false;
      const Tensor& bytes = buffer->stored->tensor;
      const int64_t row_bytes = scheme_of(table).row_bytes();
      if ((!bytes.pieces.empty() && !bytes.is_row_major()) || table.offset > bytes.count() ||
          table.rows > (bytes.count() - table.offset) / row_bytes)
        return false;
      end = table.offset + table.rows * row_bytes;
    }
    return std::ranges::all_of(tables_, [&](const BatchedTable& table) {
      return buffer_of(table.is_managed())->count() <= round_up(ends[table.is_managed() ? 1 : 0], kTableAlignment);
    });
  }

  QuantizedWeight weight_of(const BatchedTable& table, std::string name) const {
    const RowScheme scheme = scheme_of(table);
    Layout window = Layout::row_major({table.rows, scheme.row_bytes()});
    window.offset = table.offset;
    QuantizedPart codes = buffer_of(table.is_managed())->as(QuantizedPart::Role::codes);
    codes.window = window;
    if (!codes.values.pieces.empty()) {
      window.offset += codes.values.pieces[0].layout.offset;
      codes.values = Tensor::view(DType::uint8, codes.values.pieces[0].bytes, window);
    }
    codes.values.shape = window.shape;
    const std::string type =
        table.bits() == 0 ? "FP8" : fmt::format("{}{}", table.bits() > 8 ? "float" : "int", table.bits());
    QuantizedWeight weight{.name = std::move(name),
                           .scheme = fmt::format("an FBGEMM {} table", type),
                           .shape = {table.rows, table.columns},
                           .parts = {codes},
                           .recipe = "fbgemm"};
    if (table.bits() != 0) weight.codec = std::make_shared<RowCodec>(scheme);
    if (const Item* copy = named_copy_of(codes, table.offset)) {
      weight.second_name = std::exchange(weight.name, copy->name);
      weight.parts.push_back(copy->as(QuantizedPart::Role::codes));
    }
    return weight;
  }

  /// TorchRec also saves each table under the trainer's name, as a view of the buffer or of a copy of it.
  const Item* named_copy_of(const QuantizedPart& codes, int64_t offset) const {
    const std::string_view owner =
        leaf_name(parent_module(module_)) == "tbes" ? parent_module(parent_module(module_)) : module_;
    std::vector<const Item*> copies = model_.starting_with(name_in(owner, "embedding"));
    std::erase_if(copies, [&](const Item* item) {
      const Tensor& copy = item->stored->tensor;
      return copy.dtype != DType::uint8 || copy.shape != codes.values.shape ||
             (copy.is_row_major() && copy.pieces[0].layout.offset != offset);
    });
    if (copies.size() > 1 && !codes.values.pieces.empty())
      std::erase_if(copies, [&](const Item* item) {
        return item->stored->tensor.pieces.empty() || item->stored->tensor.opening() != codes.values.opening();
      });
    return copies.size() == 1 ? copies[0] : nullptr;
  }

  std::vector<size_t> accessories() const {
    std::vector<size_t> indices;
    for (const Item* item : model_.starting_with(name_in(module_, is_lifted_ ? "lifted_tensor_" : ""))) {
      if (item->count() == 0 || (item != buffer_of(false) && item != buffer_of(true) && !is_floating(item->dtype())))
        indices.push_back(item->index);
    }
    return indices;
  }

  const StoredModel& model_;
  const Node& node_;
  bool is_lifted_ = false;
  std::string_view module_;
  int64_t alignment_ = 1;
  std::vector<BatchedTable> tables_;
};

}  // namespace

void find_batched_tables(const StoredModel& model, std::vector<QuantizedWeight>& found) {
  std::map<std::string_view, size_t> numbers;  // The number of tables so far in each module.
  std::set<const Item*> done;
  const Item* row_counts = nullptr;
  bool is_pruned = false;
  for (const Node* node : model.nodes()) {
    // The row counts come before the lookup that they belong to.
    if (const Item* counts = model.behind(*node, "rows_per_table")) row_counts = counts;
    is_pruned |= node->target.starts_with("fbgemm.pruned_");
    if (!node->target.starts_with("fbgemm.int_nbit_split_embedding_")) continue;
    if (done.insert(model.behind(*node, "weights_offsets")).second) {
      const BatchedLookup lookup(model, *node, row_counts);
      lookup.add_to(found, numbers[lookup.module()], is_pruned);
    }
    row_counts = nullptr;
    is_pruned = false;
  }
}

}  // namespace pt2kit
