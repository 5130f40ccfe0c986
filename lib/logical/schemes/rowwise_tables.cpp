#include <algorithm>
#include "formats/io/json.h"
#include "formats/quantized/row_codec.h"
#include "formats/support/fail.h"
#include "formats/support/text.h"
#include "lib/logical/scales.h"
#include "lib/logical/schemes/stored_model.h"

namespace pt2kit {

void find_rowwise_tables(const StoredModel& model, std::vector<QuantizedWeight>& found) {
  for (const Node* node : model.nodes()) {
    if (!node->target.starts_with("quantized.embedding_bag_") || node->inputs.empty()) continue;
    const std::string_view width = split(node->target, '_')[2];
    const StoredModel::Item* table = model.behind(*node, node->inputs[0].name);
    if (table == nullptr || table->dtype() != DType::uint8 || table->shape().size() != 2 ||
        !is_word_of("byte 4bit 2bit", width))
      continue;
    RowScheme scheme{.bits = width == "byte" ? 8 : width[0] - '0',
                     .params = width == "byte" ? RowScheme::Params::floats_last : RowScheme::Params::halves_last};
    scheme.columns = (table->shape()[1] - scheme.param_bytes()) * 8 / scheme.bits;
    if (scheme.columns <= 0) continue;
    found.push_back({.name = table->name,
                     .scheme = fmt::format("a row-wise quantized {}-bit table", scheme.bits),
                     .shape = {table->shape()[0], scheme.columns},
                     .parts = {table->as(QuantizedPart::Role::codes)},
                     .codec = std::make_shared<RowCodec>(scheme),
                     .recipe = "pytorch",
                     .refusal = literal_of(*node, "pruned_weights") == true
                                    ? "it is a pruned table, whose rows are not the trainer's"
                                    : ""});
  }
}

}  // namespace pt2kit
