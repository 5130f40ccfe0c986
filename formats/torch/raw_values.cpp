#include "formats/torch/raw_values.h"

#include <unordered_map>
#include "formats/support/fail.h"
#include "formats/support/limits.h"

namespace pt2kit {

std::vector<Bytes> RawValues::of(const PickleValue& value) {
  std::vector<Bytes> parts(1);
  std::string description;
  std::vector<const PickleValue*> met{&value};
  std::unordered_map<const PickleValue*, uint64_t> numbers{{&value, 0}};
  const auto mention = [&](const PickleValue* inner) {
    // Whether equal texts are one object is an accident of the process that saved them.
    const bool is_leaf = inner->items.empty() && inner->members.empty() && inner->state == nullptr;
    const uint64_t number = is_leaf ? met.size() : numbers.emplace(inner, met.size()).first->second;
    if (number == met.size()) met.push_back(inner);
    append(description, number);
  };
  for (size_t done = 0; done < met.size();) {
    const PickleValue& next = *met[done++];
    visits_ += 1 + next.text.size() / sizeof(uint64_t) + next.items.size() + next.members.size();
    if (visits_ > limits::kPickleBytes / sizeof(uint64_t))
      fail_invalid("the objects that are no plain tensors are past the limit of {} bytes", limits::kPickleBytes);
    append(description, next.kind);
    if (next.kind == PickleValue::Kind::persistent && next.items[0]->items.size() >= 5) {
      const PickleValue* id = next.items[0];
      const auto storage = torch_.storages.find(id->items[2]->text);
      if (storage != torch_.storages.end()) parts.push_back(storage->second.bytes);
      mention(id->items[1]);  // Only the storage's type counts. Its key and its device say nothing of the values.
      continue;
    }
    for (const uint64_t number :
         {static_cast<uint64_t>(next.integer), next.text.size(), next.items.size(), next.members.size()})
      append(description, number);
    description += next.text;
    for (const PickleValue* inner : next.items) mention(inner);
    for (const PickleValue* inner : next.members) mention(inner);
    if (next.state != nullptr) mention(next.state);
  }
  parts[0] = memory_bytes(torch_.file->name(), std::move(description));
  return parts;
}

}  // namespace pt2kit
