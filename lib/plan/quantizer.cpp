#include "lib/plan/quantizer.h"

#include <algorithm>
#include "formats/tensor/computed.h"
#include "lib/edit/codes_edit.h"
#include "lib/edit/replace_edit.h"
#include "lib/edit/scatter_edit.h"

namespace pt2kit {
namespace {

Tensor edited(const Tensor& floats, const std::shared_ptr<const Edit>& edit) {
  return computed_tensor(floats.pieces[0].bytes->name(), DType::float32, floats.shape,
                         [floats, edit](Range range, std::byte* out) {
                           EditTally tally;
                           floats.read(range, out);
                           edit->apply(range, out, tally);
                           constexpr float kInfinity = std::numeric_limits<float>::infinity();
                           if (tally.cast.overflow > 0)
                             std::memcpy(out, &kInfinity, sizeof(float));  // The cast has clamped this infinity.
                         });
}

std::vector<Range> bands_touched(const BlockGrid& grid, const std::vector<Range>& elements) {
  std::vector<Range> bands;
  for (const Range range : elements) {
    const Range reached = grid.bands_of_elements(range);
    if (bands.empty() || reached.first > bands.back().end()) bands.push_back(reached);
    bands.back().count = reached.end() - bands.back().first;
  }
  return bands;
}

}  // namespace

void Quantizer::add(const Entry& entry, const SourceItem& item, const SourceEdits& edits, size_t pass) {
  const QuantizedWeight& weight = *entry.weight;
  if (item.form == Form::packed)
    fail_wrong_base("it is {}, but the delta was made for {}", weight.scheme, name_of(item.dtype));
  const QuantizedWeight* alike = item.form == Form::whole ? same_layout_source(weight, *item.values) : nullptr;
  if (alike == nullptr) check_takes_floats(weight);
  if (!is_floating(item.dtype)) refuse("it is {}, which takes floats and not {}", weight.scheme, name_of(item.dtype));
  const std::shared_ptr<const Edit> edit = edits.edit_for(item, entry.floats);
  if (item.elements == 0) return;

  const auto quantization =
      std::make_shared<Quantization>(Quantization{.weight = entry.weight, .elements = item.elements});
  if (alike == nullptr) quantization->global_scale = global_scale_of(entry, pass);
  const Encoded encoded =
      alike != nullptr ? Encoded{alike->stored_codes()} : encode_change(entry, item, edit, pass, *quantization);
  set_graph_scale(entry, encoded.codes);
  const bool is_partial = encoded.row_ids || encoded.bands;
  if (quantization->global_scale) {
    using enum GlobalScale::Given;
    quantization->global_scale->add(weight, quantization->floats,
                                    is_partial                 ? some_values
                                    : item.form == Form::whole ? all_values
                                                               : a_change_of_all);
  }
  if (item.form == Form::lora && !item.pair->base) plan_.adapter_sums.push_back({entry.floats, pass, edit});
  const QuantizedPart* kept_floats = alike != nullptr ? alike->part(QuantizedPart::Role::floats) : nullptr;
  for (size_t i = 0; i < weight.parts.size(); ++i) {
    const QuantizedPart& part = weight.parts[i];
    if (is_partial && part.is_of_whole()) continue;
    std::shared_ptr<const Edit> own;
    if (part.role != QuantizedPart::Role::floats) {
      own = edit_of(weight, part, encoded);
    } else if (kept_floats != nullptr && !kept_floats->values.pieces.empty()) {
      own = std::make_shared<ReplaceEdit>(ValueReader{kept_floats->values, part.values.dtype});
    } else {
      own = edits.edit_for(item, entry.parts[i]);
    }
    const auto all = static_cast<uint64_t>(part.values.count());
    const uint64_t per_value = divide_up(all, static_cast<uint64_t>(element_count(weight.shape)));
    plan_.changes.push_back({.id = entry.parts[i],
                             .pass = pass,
                             .edit = std::move(own),
                             .form = item.form,
                             .source = edits.file(),
                             .source_name = item.name,
                             .from = item.dtype,
                             .elements = std::min(all, (item.elements + quantization->requantized) * per_value),
                             .window = part.window,
                             .quantization = quantization});
  }
}

Quantizer::Encoded Quantizer::encode_change(const Entry& entry, const SourceItem& item,
                                            const std::shared_ptr<const Edit>& edit, size_t pass,
                                            Quantization& quantization) {
  const QuantizedWeight& weight = *entry.weight;
  if (item.form == Form::whole) {
    std::optional<Unquantized::Previous> earlier;
    if (const auto floats = earlier_floats_.find(entry.floats); floats != earlier_floats_.end())
      earlier = {floats->second, weight.stored_codes().codes};
    return {encode(quantization, recipe_, item.values->tensor, item.dtype, earlier)};
  }
  if (item.form == Form::rows) quantization.named_rows = edit->touched(0);
  if (item.form == Form::rows && weight.codec->has_separate_rows() && !weight.graph_scale)
    return {encode(quantization, recipe_, item.values->tensor, item.dtype), item.ids->tensor};
  const Codes codes = planned_codes(plan_, values_before(pass), entry);
  const Tensor before = weight.decode(codes);
  // New rows are no small change, so there is no point in counting the values that keep their codes.
  const auto previous =
      item.form == Form::rows ? std::nullopt : std::optional(Unquantized::Previous{before, codes.codes});
  Encoded encoded{encode(quantization, recipe_, edited(before, edit), DType::float32, previous)};
  const std::optional<std::vector<Range>> touched = edit->touched(0);
  if (!touched) return encoded;
  const BlockGrid grid = weight.codec->grid(weight.shape);
  for (const Range bands : encoded.bands.emplace(bands_touched(grid, *touched)))
    quantization.requantized += static_cast<uint64_t>(grid.elements_of(bands).count);
  quantization.requantized -= item.elements;
  return encoded;
}

PlannedValues& Quantizer::values_before(size_t pass) {
  return planned_.try_emplace(pass, plan_, PlannedValues::Tallies::ignored, pass).first->second;
}

// A folder whose fused layers have scales of their own was made by a tool that shares none, and stays so.
std::shared_ptr<GlobalScale> Quantizer::global_scale_of(const Entry& entry, size_t pass) {
  if (entry.fused.empty()) return nullptr;
  if (const auto known = global_scales_.find({pass, &entry}); known != global_scales_.end()) return known->second;
  std::vector<const Entry*> sharers = entry.fused;
  std::set<float> present = global_scales_in(plan_, values_before(pass), sharers);
  if (present.size() > 1) {
    sharers = {&entry};
    present = global_scales_in(plan_, values_before(pass), sharers);
  }
  QuantizedWeights weights;
  for (const Entry* sharer : sharers) weights.push_back(sharer->weight);
  const auto scale = std::make_shared<GlobalScale>(
      std::move(weights), present.empty() ? std::nullopt : std::optional(*present.begin()), keeps_global_scales_);
  for (const Entry* sharer : sharers) global_scales_[{pass, sharer}] = scale;
  return scale;
}

void Quantizer::set_graph_scale(const Entry& entry, const Codes& codes) {
  const std::optional<GraphScale>& present = entry.weight->graph_scale;
  if (!present || !codes.scales || !codes.zero_points) return;
  const GraphScale next{numbers_of(*codes.scales)[0], static_cast<int64_t>(numbers_of(*codes.zero_points)[0]),
                        present->nodes};
  plan_.graph_scales.erase(entry.parts[0]);
  if (next.scale == present->scale && next.zero_point == present->zero_point) return;
  if (!plan_.may_change_graph || logical_.target().models[entry.floats.model].compiled) refuse("{}", kScaleInGraph);
  plan_.graph_scales.emplace(entry.parts[0], next);
}

std::shared_ptr<const Edit> Quantizer::edit_of(const QuantizedWeight& weight, const QuantizedPart& part,
                                               const Encoded& encoded) {
  ValueReader values{values_for(weight, part, encoded.codes), part.values.dtype};
  const int64_t per_row = part.values.count() / (weight.shape.empty() ? 1 : weight.shape[0]);
  if (encoded.row_ids)
    return std::make_shared<ScatterEdit>(*encoded.row_ids, weight.shape[0], per_row, std::move(values));
  std::optional<std::vector<Range>> ranges = encoded.bands;
  if (ranges) {
    for (Range& range : *ranges) range = weight.codec->elements_of(part.coded_as(), weight.shape, range);
  }
  return std::make_shared<CodesEdit>(std::move(values), std::move(ranges), part.role == QuantizedPart::Role::codes);
}

void Quantizer::follow_copies(size_t first) {
  if (logical_.quantized().entries().empty()) return;
  std::set<WeightId> given;
  for (const Change& change : std::span(plan_.changes).subspan(first)) {
    if (!change.window) given.insert(change.id);
  }
  for (size_t index = first, end = plan_.changes.size(); index < end; ++index) {
    const Change& change = plan_.changes[index];
    const Entry* holder = logical_.quantized().holder_of(change.id);
    if (holder == nullptr || !holder->weight->parts[0].window || given.contains(holder->parts[0]) ||
        change.quantization || change.window || change.form == Form::packed || change.is_from_target)
      continue;
    plan_.changes.push_back({.id = holder->parts[0],
                             .pass = change.pass,
                             .edit = change.edit,
                             .form = change.form,
                             .source = change.source,
                             .source_name = change.source_name,
                             .from = change.from,
                             .elements = change.elements,
                             .window = holder->weight->parts[0].window});
  }
}

}  // namespace pt2kit
