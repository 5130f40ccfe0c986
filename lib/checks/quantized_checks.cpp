#include <algorithm>
#include <cmath>

#include "formats/io/json.h"
#include "formats/numeric/distance.h"
#include "formats/support/text.h"
#include "formats/tensor/partial.h"
#include "lib/checks/planned_changes.h"
#include "lib/checks/quantized_change.h"

namespace pt2kit {
namespace {

bool is_encoded_here(const Change& change) { return change.quantization && !change.quantization->recipe.empty(); }

/// The quantized weights that get floats, each once.
std::vector<const QuantizedIndex::Entry*> encoded_weights(const PlannedChanges& changes) {
  std::set<const QuantizedWeight*> encoded;
  for (const Change* change : changes.all()) {
    if (is_encoded_here(*change)) encoded.insert(change->quantization->weight.get());
  }
  std::vector<const QuantizedIndex::Entry*> entries;
  for (const QuantizedIndex::Entry& entry : changes.logical.quantized().entries()) {
    if (encoded.contains(entry.weight.get())) entries.push_back(&entry);
  }
  return entries;
}

/// The other part of a weight that its codes mean nothing without, if the sources do not give it. "" if there is none.
std::string missing_part_of(PlannedChanges& changes, WeightId codes) {
  const QuantizedIndex::Entry* holder = changes.logical.quantized().holder_of(codes);
  if (holder == nullptr) {
    // A byte tensor beside a float is more often a mask than codes, so only a name tells its scale.
    const Weight& weight = changes.target.at(codes);
    const std::string scale = is_narrow(weight.meta.dtype) ? changes.logical.scale_of(codes) : "";
    const std::string label = changes.target.models[codes.model].name + ":" + scale;
    const bool is_scale = is_floating(weight.meta.dtype) || lower_case(scale).find("scale") != std::string::npos;
    const NameMatcher& names = changes.matcher.names();
    return is_scale && names.knows(label) && !changes.is_given(names.require(label)) ? scale : "";
  }
  if (holder->parts[0] != codes) return {};
  if (holder->weight->graph_scale) return "the scale in the graph";
  for (size_t i = 1; i < holder->parts.size(); ++i) {
    const QuantizedPart& part = holder->weight->parts[i];
    const bool is_needed = part.role != QuantizedPart::Role::floats && part.role != QuantizedPart::Role::codes &&
                           part.role != QuantizedPart::Role::shape;
    const Weight& stored = changes.target.at(holder->parts[i]);
    if (is_needed && stored.byte_count() > 0 && !changes.is_given(holder->parts[i])) return part.name;
  }
  return {};
}

/// Rows or elements of codes are a patch under the present scales. Whole codes come from quantizing afresh.
void check_codes_bring_scales(PlannedChanges& changes, Faults& faults) {
  for (const Change* change : changes.all()) {
    const Weight& weight = changes.target.at(change->id);
    if (change->form != Form::whole || change->quantization || !could_be_codes(weight.meta.dtype) ||
        weight.views.empty())
      continue;
    const std::string missing = missing_part_of(changes, change->id);
    if (missing.empty() || !changes.alters(change->id)) continue;
    faults.add({Check::old_scales,
                fmt::format("{}: its new codes come without {}, so they would be read under the old one",
                            changes.target.label_of(change->id), missing),
                "Give every part of a quantized weight in the same run, or give its floats."});
  }
}

/// The `transform_config` of a rotated model, or null.
Json rotation_of(const SchemeClues& clues) {
  const Json config = clues.config.empty() ? Json() : parse_json(clues.config, "the quantization_config");
  const Json& rotation = member_or_null(config, "transform_config");
  return rotation.empty() ? Json() : rotation;
}

/// An engine rotates a layer's inputs as the target's config says, whatever the codes were made for.
void check_rotation_of_sources(PlannedChanges& changes, Faults& faults) {
  if (changes.all().empty()) return;
  const Json own = rotation_of(changes.target.models[changes.all().front()->id.model].clues);
  for (const MatchedSource* source : changes.matcher.sources()) {
    const auto clues = source->file.set.clues.find("");
    if (source->file.is_from_channel || clues == source->file.set.clues.end() || clues->second.config.empty() ||
        nlohmann::json(rotation_of(clues->second)) == nlohmann::json(own))
      continue;
    faults.add({Check::transformed,
                fmt::format("{}: its transform_config is not the target's, so its weights are rotated in another way",
                            source->file.set.name),
                "Serve that folder itself, or quantize the new model with the target's recipe."});
  }
}

/// A smoothing moves factors from each norm into the layers after it, and a rotation turns every layer. A trainer's
/// floats have gone through neither. A source that brings codes was made by the same quantizer, so its floats have gone
/// through the same transform.
void check_transforms(PlannedChanges& changes, Faults& faults) {
  const SchemeClues& clues = changes.target.models[changes.all().empty() ? 0 : changes.all().front()->id.model].clues;
  const bool rotated = !rotation_of(clues).is_null();
  if (!rotated && clues.smoothing.empty()) return;
  const auto brings_codes = [&](const Change* change) {
    return changes.logical.quantized().holder_of(change->id) != nullptr && !is_encoded_here(*change);
  };
  const std::vector<const QuantizedIndex::Entry*> encoded = encoded_weights(changes);
  if (encoded.empty() && std::ranges::any_of(changes.all(), brings_codes)) return;
  // The scales of a calibrated model's activations were measured on smoothed values, so it cannot lose its smoothing.
  const bool is_calibrated =
      std::ranges::any_of(encoded, [](const QuantizedIndex::Entry* entry) { return entry->weight->is_calibrated; });
  if (!rotated && !is_calibrated && changes.replaces_all_parameters()) return;

  std::set<WeightId> seen;
  for (const Change* change : changes.all()) {
    const QuantizedIndex::Entry* holder = changes.logical.quantized().holder_of(change->id);
    const WeightId id = holder != nullptr ? holder->floats : change->id;
    if (change->form == Form::packed || !is_floating(change->from) || seen.contains(id) || !changes.alters(change->id))
      continue;
    seen.insert(id);
    faults.add(
        {Check::transformed,
         fmt::format("{}: the model was {}, and these floats were not", changes.target.label_of(id),
                     rotated ? "rotated, as its transform_config says"
                             : fmt::format("smoothed, as {} in its recipe.yaml says", clues.smoothing)),
         rotated || is_calibrated
             ? "Quantize the new model with the same recipe, and give that folder."
             : "Give a whole checkpoint, which replaces the norms too. Merge an adapter into the float model first."});
  }
}

/// GPTQ, AWQ and observers that search choose better codes than the nearest ones, with data or time that we lack.
void check_rounding(PlannedChanges& changes, Faults& faults) {
  for (const QuantizedIndex::Entry* entry : encoded_weights(changes)) {
    const std::string& rounding = changes.target.models[entry->floats.model].clues.rounding;
    if (rounding.empty()) continue;
    faults.add(
        {Check::plain_rounding,
         fmt::format("{}: its codes were not made by plain rounding, as {} shows", entry->weight->name, rounding),
         "Quantize the new model with the same recipe, and give that folder."});
  }
}

/// An engine applies one global scale to all the layers that it fuses. Floats keep them equal, and stored parts may
/// not.
void check_shared_global_scales(PlannedChanges& changes, Faults& faults) {
  std::set<const QuantizedIndex::Entry*> judged;
  for (const Change* change : changes.all()) {
    const QuantizedIndex::Entry* holder = changes.logical.quantized().holder_of(change->id);
    if (holder == nullptr || holder->fused.size() < 2 || is_encoded_here(*change) ||
        change->id != holder->id_of(QuantizedPart::Role::global_scale) || !judged.insert(holder->fused[0]).second)
      continue;
    std::vector<std::string> others;
    for (const QuantizedIndex::Entry* entry : holder->fused) {
      if (!changes.is_given(entry->id_of(QuantizedPart::Role::global_scale))) others.push_back(entry->weight->name);
    }
    if (!others.empty() && global_scales_in(changes.plan, changes.before(), holder->fused).size() == 1 &&
        global_scales_in(changes.plan, changes.after(), holder->fused).size() > 1)
      faults.add("{}: an engine fuses it with {}, which would be left with another global scale; give those too",
                 holder->weight->name, join(others, " and "));
  }
}

/// PT2E folds a batch norm into the convolution or linear layer before it. If that layer had a bias of its own, the
/// archive has no trace of the norm. A whole checkpoint shows it, by tensors that nothing takes.
void check_folded_norms(PlannedChanges& changes, Faults& faults) {
  const std::vector<std::string>& unused = changes.plan.report.unused;
  const auto norm = std::ranges::find(unused, "running_var", leaf_name);
  for (const QuantizedIndex::Entry* entry : encoded_weights(changes)) {
    const std::string& name = entry->weight->name;
    if (!entry->weight->scheme.starts_with("PT2E")) continue;
    if (norm != unused.end())
      return faults.add(
          "{}: the target lacks this batch norm, so it may be folded into a quantized layer such as {}; quantize the "
          "new model afresh",
          *norm, name);
    const std::string bias = fmt::format("{}:{}bias", changes.target.models[entry->floats.model].name,
                                         name.substr(0, name.size() - leaf_name(name).size()));
    if (!changes.matcher.names().knows(bias) || changes.replaces_all_parameters()) continue;
    faults.add({Check::folded_norm,
                fmt::format(
                    "{}: PT2E may have folded a batch norm into it, and only a whole checkpoint would show that", name),
                "Give the model's whole state dict. Merge an adapter into the float model first."});
  }
}

/// The norm of a whole matrix, and the norm of its longest row.
std::pair<double, double> norms_of(const Tensor& values, Range held) {
  const int64_t length = row_length_of(values.shape);
  double total = 0;
  double longest = 0;
  std::vector<float> rows;
  for (const Range part : cut(held, std::max<int64_t>(kChunkElements / length, 1) * length)) {
    rows.resize(static_cast<size_t>(part.count));
    read_rounded(values, part, DType::float32, rows.data());
    for (int64_t at = 0; at + length <= part.count; at += length) {
      const auto* row = reinterpret_cast<const std::byte*>(rows.data() + at);
      const double squares = distance_between(DType::float32, row, row, static_cast<size_t>(length)).squared_old;
      total += squares;
      longest = std::max(longest, squares);
    }
  }
  return {std::sqrt(total), std::sqrt(longest)};
}

/// How many times larger a weight or its longest row becomes. A rank of a sharded trainer judges its own slices.
double growth_of(PlannedChanges& changes, const QuantizedIndex::Entry& entry, const Tensor& floats) {
  const Tensor before = entry.weight->values.value_or(Tensor());
  const Range held = held_values(changes.plan, entry);
  double growth = 0;
  const auto compare = [&](const Tensor& old_values, const Tensor& new_values, Range range) {
    const auto [old_norm, old_row] = norms_of(old_values, range);
    const auto [new_norm, new_row] = norms_of(new_values, range);
    growth = std::max({growth, new_norm / old_norm, new_row / old_row});
  };
  // Decoding new codes would settle a global scale, on which the ranks of a trainer have yet to agree.
  if (is_partial(floats) || (!entry.fused.empty() && held.count == floats.count() && floats.shape == before.shape)) {
    for (const Region& region : held_regions(floats))
      compare(before.box(region.origin, region.shape), floats.box(region.origin, region.shape), {0, region.count()});
  } else {
    compare(before, entry.weight->decode(planned_codes(changes.plan, changes.after(), entry)), held);
  }
  return growth;
}

/// A calibrated model clips each activation at the largest value that calibration saw, and a layer's outputs grow with
/// its rows.
void check_calibration(PlannedChanges& changes, Faults& faults) {
  constexpr double kMostGrowth = 1.25;
  const QuantizedIndex& quantized = changes.logical.quantized();
  const bool brings_scales = std::ranges::any_of(
      changes.weights(), [&](WeightId id) { return quantized.is_accessory(id) && changes.alters(id); });
  if (brings_scales || faults.allows(Check::calibration)) return;
  std::map<const QuantizedWeight*, Tensor> floats;
  for (const Change* change : changes.all()) {
    if (is_encoded_here(*change)) floats[change->quantization->weight.get()] = change->quantization->floats;
  }
  for (const QuantizedIndex::Entry* entry : encoded_weights(changes)) {
    const QuantizedWeight& weight = *entry->weight;
    if (!weight.is_calibrated || !weight.values || changes.target.at(entry->parts[0]).is_placeholder()) continue;
    const double growth = growth_of(changes, *entry, floats.at(&weight));
    if (growth > kMostGrowth)
      faults.add(
          {Check::calibration,
           fmt::format(
               "{}: its rows grow {:.3g} times, so its outputs would outgrow the calibrated scales of the activations",
               weight.name, growth),
           "Quantize and calibrate the new model afresh."});
  }
}

}  // namespace

void check_quantized_changes(PlannedChanges& changes, Faults& faults) {
  check_codes_bring_scales(changes, faults);
  check_transforms(changes, faults);
  check_rotation_of_sources(changes, faults);
  check_rounding(changes, faults);
  check_shared_global_scales(changes, faults);
  check_folded_norms(changes, faults);
  check_calibration(changes, faults);
}

}  // namespace pt2kit
