#include "lib/plan/quantizer.h"

#include <algorithm>
#include "formats/quantized/block_grid.h"
#include "formats/tensor/computed.h"
#include "lib/edit/codes_edit.h"
#include "lib/edit/replace_edit.h"
#include "lib/edit/scatter_edit.h"

namespace pt2kit {
namespace {

/// For a table, each row is a band.
BlockGrid grid_of(const QuantizedWeight& weight) {
  const auto* blocks = std::get_if<BlockScheme>(&weight.codec);
  return {weight.shape, blocks != nullptr ? blocks->block : Shape{1, weight.shape[1]}};
}

bool rows_stand_alone(const QuantizedWeight& weight) {
  const auto* blocks = std::get_if<BlockScheme>(&weight.codec);
  return blocks == nullptr || (blocks->block[0] == 1 && !weight.graph_scale);
}

Tensor edited(const Tensor& floats, const std::shared_ptr<const Edit>& edit) {
  return computed_tensor(floats.pieces[0].bytes->name(), DType::float32, floats.shape,
                         [floats, edit](Range range, std::byte* out) {
                           EditTally tally;
                           floats.read(range, out);
                           edit->apply(range, out, tally);
                           constexpr float kInfinity = std::numeric_limits<float>::infinity();
                           if (tally.cast.overflow > 0)
                             std::memcpy(out, &kInfinity, sizeof(float));  // Which the cast has clamped.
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

std::span<const QuantizedIndex::Entry* const> quantized_takers(const LogicalWeights& logical, WeightId id, Form form,
                                                               DType dtype, const std::set<WeightId>& given) {
  const Weight& weight = logical.target().at(id);
  const bool are_its_bytes = could_be_codes(weight.meta.dtype) && (dtype == weight.meta.dtype || !is_floating(dtype));
  if (weight.is_tensor() && (form == Form::packed || are_its_bytes)) return {};
  const auto takers = logical.quantized().named_by(id);
  // Beside their codes, floats are only those that PT2E left behind.
  const auto has_codes = [&](const QuantizedIndex::Entry* entry) {
    return entry->parts[0] != id && given.contains(entry->parts[0]) && !entry->weight->graph_scale;
  };
  return !could_be_codes(weight.meta.dtype) && weight.is_tensor() && std::ranges::any_of(takers, has_codes)
             ? takers.first(0)
             : takers;
}

void Quantizer::add(const Entry& entry, const Proposal& proposal, const TargetRules& rules, const std::string& file,
                    size_t step) {
  const QuantizedWeight& weight = *entry.weight;
  if (proposal.form == Form::packed)
    fail_wrong_base("it is {}, but the delta was made for {}", weight.scheme, name_of(proposal.dtype));
  const QuantizedWeight* alike = proposal.form == Form::whole ? same_layout_source(weight, *proposal.values) : nullptr;
  if (alike == nullptr) check_takes_floats(weight);
  if (!is_floating(proposal.dtype))
    refuse("it is {}, which takes floats and not {}", weight.scheme, name_of(proposal.dtype));
  for (const WeightId id : entry.parts) rules.check_changeable(id);
  const std::shared_ptr<const Edit> edit = proposal.make_edit(rules, entry.floats);
  if (proposal.elements == 0) return;

  const auto quantization =
      std::make_shared<Quantization>(Quantization{.weight = entry.weight, .elements = proposal.elements});
  const Encoded encoded =
      alike != nullptr ? Encoded{alike->stored_codes()} : encode_change(entry, proposal, edit, step, *quantization);
  set_graph_scale(entry, encoded.codes);
  const QuantizedPart* kept_floats = alike != nullptr ? alike->part(QuantizedPart::Role::floats) : nullptr;
  for (size_t i = 0; i < weight.parts.size(); ++i) {
    const QuantizedPart& part = weight.parts[i];
    std::shared_ptr<const Edit> own;
    if (part.role != QuantizedPart::Role::floats) {
      own = edit_of(weight, part, encoded);
    } else if (kept_floats != nullptr && !kept_floats->values.pieces.empty()) {
      own = std::make_shared<ReplaceEdit>(ValueReader{kept_floats->values, part.values.dtype});
    } else {
      own = proposal.make_edit(rules, entry.parts[i]);
    }
    const auto all = static_cast<uint64_t>(part.values.count());
    const uint64_t per_value = divide_up(all, static_cast<uint64_t>(element_count(weight.shape)));
    plan_.changes.push_back({.id = entry.parts[i],
                             .step = step,
                             .edit = std::move(own),
                             .form = proposal.form,
                             .source = file,
                             .source_name = proposal.name,
                             .from = proposal.dtype,
                             .elements = std::min(all, (proposal.elements + quantization->requantized) * per_value),
                             .window = part.window,
                             .quantization = quantization});
  }
}

Quantizer::Encoded Quantizer::encode_change(const Entry& entry, const Proposal& proposal,
                                            const std::shared_ptr<const Edit>& edit, size_t step,
                                            Quantization& quantization) {
  const QuantizedWeight& weight = *entry.weight;
  if (proposal.form == Form::whole) return {encode(quantization, recipe_, proposal.values->tensor, proposal.dtype)};
  if (proposal.form == Form::rows && rows_stand_alone(weight))
    return {encode(quantization, recipe_, proposal.values->tensor, proposal.dtype), proposal.ids->tensor};
  const Codes codes = codes_before(entry, step);
  const Tensor before = weight.decode(codes);
  // New rows are no small change, so it would say nothing that some keep their codes.
  const auto previous =
      proposal.form == Form::rows ? std::nullopt : std::optional(Unquantized::Previous{before, codes.codes});
  Encoded encoded{encode(quantization, recipe_, edited(before, edit), DType::float32, previous)};
  const std::optional<std::vector<Range>> touched = edit->touched(0);
  if (!touched) return encoded;
  const BlockGrid grid = grid_of(weight);
  for (const Range bands : encoded.bands.emplace(bands_touched(grid, *touched)))
    quantization.requantized += static_cast<uint64_t>(grid.elements_of(bands).count);
  quantization.requantized -= proposal.elements;
  return encoded;
}

Codes Quantizer::codes_before(const Entry& entry, size_t step) {
  PlannedValues& planned = planned_.try_emplace(step, plan_, PlannedValues::Tallies::ignored, step).first->second;
  return planned_codes(plan_, planned, entry);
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
  ValueReader values{values_for(part, encoded.codes), part.values.dtype};
  const int64_t per_row = part.values.count() / (weight.shape.empty() ? 1 : weight.shape[0]);
  if (encoded.row_ids)
    return std::make_shared<ScatterEdit>(*encoded.row_ids, weight.shape[0], per_row, std::move(values));
  std::optional<std::vector<Range>> ranges = encoded.bands;
  if (!ranges) return std::make_shared<CodesEdit>(std::move(values), std::nullopt);
  const BlockGrid grid = grid_of(weight);
  for (Range& range : *ranges) {
    range = part.role == QuantizedPart::Role::codes ? grid.elements_of(range) : grid.scales_of(range);
    if (std::holds_alternative<RowScheme>(weight.codec))
      range = {range.first / weight.shape[1] * per_row, range.count / weight.shape[1] * per_row};
  }
  return std::make_shared<CodesEdit>(std::move(values), std::move(ranges));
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
        change.quantization || change.window || change.form == Form::packed || change.source == plan_.source().name)
      continue;
    plan_.changes.push_back({.id = holder->parts[0],
                             .step = change.step,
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
