#include "lib/plan/proposals.h"

#include "formats/support/text.h"
#include "lib/edit/lora_edit.h"
#include "lib/edit/packed_edit.h"
#include "lib/edit/replace_edit.h"
#include "lib/edit/scatter_edit.h"
#include "lib/plan/adapter_layers.h"

namespace pt2kit {
namespace {

/// The names that look like half of a pair, and are weights of their own.
std::unordered_set<std::string> whole_despite_name(const TensorSet& set, const NameMatcher& matcher) {
  std::vector<std::string> names;
  for (const NamedTensor& item : set.tensors) {
    if (looks_like_half_of_pair(item.name)) names.push_back(item.name);
  }
  const std::vector<NameMatch> matches = matcher.match_quietly(names);
  std::unordered_set<std::string> whole;
  for (size_t i = 0; i < names.size(); ++i) {
    if (matches[i].id) whole.insert(names[i]);
  }
  return whole;
}

std::shared_ptr<const Edit> scatter_edit(const DeltaItem& item, const TargetRules& rules, WeightId id) {
  const Shape& shape = rules.meta_of(id).layout.shape;
  const Tensor& ids = item.ids->tensor;
  if (!item.ids->unreadable.empty() || ids.shape.size() != 1 ||
      (ids.dtype != DType::int32 && ids.dtype != DType::int64))
    refuse("{} must be a vector of int32 or int64, not {} {}", item.ids->name, name_of(ids.dtype),
           shape_text(ids.shape));
  const bool by_rows = item.form == Form::rows;
  if (by_rows && shape.empty()) refuse("it is a scalar, which has no rows");
  Shape expected = by_rows ? shape : Shape(1);
  expected[0] = ids.count();
  ValueReader reader = rules.reader_for_change(id, *item.values, expected);
  return std::make_shared<ScatterEdit>(ids, by_rows ? shape[0] : element_count(shape),
                                       by_rows ? row_length_of(shape) : 1, std::move(reader));
}

Proposal propose_plain(const DeltaItem& item) {
  const auto make = [item](const TargetRules& rules, WeightId id) -> std::shared_ptr<const Edit> {
    if (item.form != Form::whole) return scatter_edit(item, rules, id);
    return std::make_shared<ReplaceEdit>(rules.reader_for_change(id, *item.values, rules.meta_of(id).layout.shape));
  };
  const Tensor& values = item.values->tensor;
  return {.name = item.name,
          .form = item.form,
          .dtype = values.dtype,
          .shape = values.shape,
          .elements = static_cast<uint64_t>(values.count()),
          .make_edit = make,
          .optional = item.values->implied || item.values->is_accessory,
          .values = item.values,
          .ids = item.ids};
}

Proposal propose_packed(const std::shared_ptr<const PackedDelta>& delta, const PackedTensor& tensor) {
  uint64_t changed = 0;
  for (const PackedChunk& chunk : tensor.chunks) changed += chunk.changed;
  const auto make = [delta, &tensor, changed](const TargetRules& rules, WeightId id) {
    const TensorMeta& meta = rules.meta_of(id);
    if (changed > 0) rules.check_changeable(id);
    if (meta.dtype != tensor.dtype || meta.layout.shape != tensor.shape) {
      fail_wrong_base("it is {} {}, but the delta was made for {} {}", meta.dtype_name(), shape_text(meta.layout.shape),
                      name_of(tensor.dtype), shape_text(tensor.shape));
    }
    return std::make_shared<PackedEdit>(delta, tensor);
  };
  // A tensor that it leaves alone may be one that the deployment does not have, such as an inlined scalar.
  return {.name = tensor.name,
          .form = Form::packed,
          .dtype = tensor.dtype,
          .shape = tensor.shape,
          .elements = changed,
          .make_edit = make,
          .optional = changed == 0 || tensor.is_tied_name,
          .packed = &tensor};
}

Proposal propose_lora(const LoraPair& pair, const std::shared_ptr<const AdapterLayers>& layers) {
  const auto make = [&pair, layers](const TargetRules& rules, WeightId id) {
    rules.check_changeable(id);
    rules.check_cast_to(id, DType::float32);
    return std::make_shared<LoraEdit>(pair, layers->is_square_transposed(pair, id), rules.meta_of(id).dtype,
                                      rules.meta_of(id).layout.shape);
  };
  Shape shape = pair.a.shape;
  shape[0] = pair.b.shape[0];
  return {.name = pair.name,
          .form = Form::lora,
          .dtype = DType::float32,
          .shape = shape,
          .elements = static_cast<uint64_t>(element_count(shape)),
          .make_edit = make,
          .pair = &pair};
}

/// The tensors that say what a proposal does. An embedding's factors are put as those of the output layer that it is
/// tied to.
std::vector<Tensor> tensors_of(const Proposal& proposal) {
  std::vector<Tensor> tensors;
  for (const NamedTensor* item : {proposal.values, proposal.ids}) {
    if (item != nullptr && item->unreadable.empty()) tensors.push_back(item->tensor);
  }
  if (proposal.pair == nullptr) return tensors;
  const LoraPair& pair = *proposal.pair;
  const bool is_turned = pair.is_embedding && pair.a.shape.size() == 2 && pair.b.shape.size() == 2;
  tensors = {is_turned ? pair.b.permuted({1, 0}) : pair.a, is_turned ? pair.a.permuted({1, 0}) : pair.b};
  if (pair.base) tensors.push_back(*pair.base);
  return tensors;
}

/// Empty if its values cannot be read.
std::string opening_of(const Proposal& proposal) {
  if (proposal.values != nullptr && !proposal.values->unreadable.empty()) return {};
  std::string text = fmt::format("{} {}", name_of(proposal.form), proposal.pair != nullptr ? proposal.pair->scale : 0);
  for (const Tensor& tensor : tensors_of(proposal)) text += tensor.opening();
  for (const PackedChunk& chunk : proposal.packed != nullptr ? proposal.packed->chunks : std::vector<PackedChunk>())
    append(text, std::array{chunk.base_hash, chunk.result_hash});
  return text;
}

}  // namespace

void EqualProposals::add(const Proposal& proposal) {
  if (std::string opening = opening_of(proposal); !opening.empty()) by_opening_.emplace(std::move(opening), &proposal);
}

const Proposal* EqualProposals::find(const Proposal& proposal) const {
  for (auto [other, end] = by_opening_.equal_range(opening_of(proposal)); other != end; ++other) {
    if (std::ranges::equal(tensors_of(proposal), tensors_of(*other->second), &Tensor::has_values_of))
      return other->second;
  }
  return nullptr;
}

Proposal propose_whole(const NamedTensor& values) { return propose_plain({.name = values.name, .values = &values}); }

bool looks_like_half_of_pair(const std::string& name) {
  const std::string_view leaf = leaf_name(name);
  return leaf == "rows" || leaf == "indices" || leaf == "values";
}

std::vector<Proposal> proposals_of(const DeltaFile& delta, const LogicalWeights& logical, const NameMatcher& matcher) {
  std::vector<Proposal> proposals;
  for (const DeltaItem& item : items_of(delta.set, whole_despite_name(delta.set, matcher)))
    proposals.push_back(propose_plain(item));
  if (delta.packed) {
    for (const PackedTensor& tensor : delta.packed->tensors) {
      Proposal proposal = propose_packed(delta.packed, tensor);
      proposals.push_back(proposal);
      proposal.optional = true;
      for (const std::string& name : tensor.tied) proposals.emplace_back(proposal).name = name;
    }
  }
  if (delta.lora) {
    const auto layers = std::make_shared<const AdapterLayers>(*delta.lora, logical, matcher);
    for (const LoraPair& pair : delta.lora->pairs) proposals.push_back(propose_lora(pair, layers));
  }
  return proposals;
}

}  // namespace pt2kit
