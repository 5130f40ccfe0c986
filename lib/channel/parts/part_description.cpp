#include "lib/channel/parts/part_description.h"

namespace pt2kit {
namespace {

constexpr int64_t kDescriptionFormat = 1;

void read_listed_members(PartDescription& part, const Json& json) {
  for (const Json& share : to_array(json.at("shares"))) {
    const ShareKey key{
        to_text(share.at(0)), to_integers(share.at(1)), {to_integers(share.at(2)), to_integers(share.at(3))}};
    part.shares[key] = static_cast<uint64_t>(to_integer(share.at(4)));
  }
  for (const auto& [name, bits] : to_object(json.at("moved"))) {
    const auto number = [&bits = bits](size_t index) { return std::bit_cast<double>(to_integer(bits.at(index))); };
    part.moved[name] = {{number(0), number(1)}, number(2)};
  }
  for (const Json& name : to_array(json.at("spared"))) part.spared.push_back(to_text(name));
  for (const Json& tensor : to_array(json.at("tensors"))) {
    const std::optional<DType> dtype = find_dtype(&DTypeInfo::name, to_text(tensor.at(1)));
    if (!dtype) fail_invalid("it has an unknown dtype");
    part.tensors.push_back({to_text(tensor.at(0)), *dtype, to_integers(tensor.at(2))});
  }
  for (const auto& [key, value] : to_object(json.at("metadata"))) part.metadata[key] = to_text(value);
}

}  // namespace

PartDescription PartDescription::parse(const std::string& text) {
  const Json json = parse_json(text, "the description of a part");
  return reading_json("the description of a part", [&] {
    if (integer_at(json, "format_version") != kDescriptionFormat)
      fail_invalid("its rank runs another release of pt2kit");
    PartDescription part;
    part.channel = to_text(json.at("channel"));
    part.base = count_at(json, "base");
    part.base_hash = to_text(json.at("base_hash"));
    part.delta = StoredObject::from(json.at("delta"));
    if (!json.at("snapshot").is_null()) part.snapshot = Snapshot::Member::part_from(json.at("snapshot"));
    part.values_changed = count_at(json, "values_changed");
    part.adapters = MergedAdapters::from(json.at("adapters"));
    part.cast = to_text(json.at("cast"));
    read_listed_members(part, json);
    return part;
  });
}

std::string PartDescription::text() const {
  Json share_list = Json::array();
  for (const auto& [key, offset] : shares)
    share_list.push_back(Json::array({key.name, key.whole, key.region.origin, key.region.shape, offset}));
  // A sum may be a NaN, which JSON lacks, so each is given by its bits.
  Json sums = Json::object();
  const auto bits = [](double number) { return std::bit_cast<int64_t>(number); };
  for (const auto& [name, sum] : moved)
    add_member(sums, name,
               {bits(sum.distance.squared_change), bits(sum.distance.squared_old), bits(sum.least_squares)});
  Json tensor_list = Json::array();
  for (const auto& [name, dtype, shape] : tensors) tensor_list.push_back(Json::array({name, name_of(dtype), shape}));
  return dump_json({{"format_version", kDescriptionFormat},
                    {"channel", channel},
                    {"base", base},
                    {"base_hash", base_hash},
                    {"delta", StoredObject::json_of(delta)},
                    {"snapshot", snapshot ? snapshot->json_as_part() : Json()},
                    {"shares", std::move(share_list)},
                    {"values_changed", values_changed},
                    {"moved", std::move(sums)},
                    {"spared", spared},
                    {"adapters", adapters.empty() ? Json() : adapters.json()},
                    {"tensors", std::move(tensor_list)},
                    {"metadata", metadata},
                    {"cast", cast}});
}

}  // namespace pt2kit
