#include <algorithm>
#include "formats/io/json.h"
#include "formats/support/fail.h"
#include "formats/support/text.h"
#include "lib/logical/scales.h"
#include "lib/logical/schemes/stored_model.h"

namespace pt2kit {
namespace {

/// The tensors that give a scheme away, each as what follows the name of the layer.
struct Signature {
  std::string_view codes;
  std::string_view scales;
  std::string_view weight;
  std::string_view scheme;  // The scheme is empty if only a config can name it.
};

constexpr std::array kSignatures{
    Signature{".qweight", ".scales", ".weight", "GPTQ or AWQ"},
    Signature{".weight", ".weight.absmax", ".weight", "bitsandbytes"},
    Signature{".weight", ".SCB", ".weight", "bitsandbytes"},
    Signature{".weight", ".weight_scale_2", ".weight", "another kind of FP4"},
    Signature{".weight_packed", ".weight_global_scale", ".weight", "another kind of FP4"},
    Signature{"_blocks", "_scales", "", "FP4"},
    Signature{".weight_packed", ".weight_scale", ".weight", "another kind of packed compressed-tensors"},
    Signature{".weight", ".weight_scale", ".weight", ""},
    Signature{".weight", ".weight_scale_inv", ".weight", ""}};

std::string scheme_name(const Signature& signature, const std::string& method, const Json& algorithm) {
  if (method.starts_with("modelopt") && algorithm.is_string()) return "ModelOpt's " + to_text(algorithm);
  if (signature.codes == ".qweight" && !method.empty())
    return method == "gptq" ? "GPTQ" : method == "awq" ? "AWQ" : method;
  if (!signature.scheme.empty() || method.empty()) return std::string(signature.scheme);
  return is_word_of("fp8 compressed-tensors", method) ? "another kind of " + method : method;
}

}  // namespace

void find_unknown_schemes(const StoredModel& model, std::vector<QuantizedWeight>& found) {
  const std::string method = model.method();
  const Json& algorithm = member_or_null(model.config(), "quant_algo");
  for (const StoredModel::Item& codes : model.items()) {
    if (!could_be_codes(codes.dtype())) continue;
    for (const Signature& signature : kSignatures) {
      if (!codes.name.ends_with(signature.codes)) continue;
      const std::string layer = codes.name.substr(0, codes.name.size() - signature.codes.size());
      const StoredModel::Item* scales = model.find(layer + std::string(signature.scales));
      if (scales == nullptr || scheme_name(signature, method, algorithm).empty()) continue;
      std::vector<const StoredModel::Item*> parts =
          model.starting_with(signature.weight.empty() ? scales->name : layer + ".");
      std::erase_if(parts, [](const StoredModel::Item* part) { return leaf_name(part->name) == "bias"; });
      parts.insert(parts.begin(), &codes);
      found.push_back(unknown_weight(layer + std::string(signature.weight),
                                     printable(scheme_name(signature, method, algorithm)), parts));
      break;
    }
  }
}

}  // namespace pt2kit
