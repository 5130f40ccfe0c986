// Finds the weights of an AOTInductor package in each of their four possible locations.

#include <algorithm>

#include "formats/io/json.h"
#include "formats/pt2/archive_builder.h"
#include "formats/pt2/compiled/elf.h"
#include "formats/pt2/compiled/wrapper_source.h"
#include "formats/support/limits.h"

namespace pt2kit {
namespace {

const std::string kStartSymbol = "_binary_constants_bin_start";
const std::string kEndSymbol = "_binary_constants_bin_end";

class PackageReader {
  using Takers = Weight::Takers;
  using WeightLocation = CompiledCode::WeightLocation;

 public:
  PackageReader(ArchiveBuilder& builder, Model& model, CompiledCode& code)
      : builder_(builder), container_(builder.container()), model_(model), code_(code) {}

  void read() {
    read_metadata();
    const auto source_entry = find_file("wrapper.cpp");
    if (!source_entry)
      fail_invalid("{}: the compiled model {} has no *wrapper.cpp, which describes its weights", container_.name,
                   printable(model_.name));
    const Entry& entry = container_.entries[*source_entry];
    const std::string text = entry.read(limits::kJsonBytes);
    WrapperSource source = in_context(entry.bytes->name(), [&] { return parse_wrapper_source(text); });
    code_.source_entry = *source_entry;
    code_.inputs = std::move(source.inputs);
    code_.outputs = std::move(source.outputs);
    code_.folds_at_load =
        std::erase_if(source.constants, [](const WrapperConstant& constant) { return constant.folded; }) > 0;
    constants_ = std::move(source.constants);
    for (const WrapperConstant& constant : constants_) total_bytes_ = checked_add(total_bytes_, constant.data_bytes);

    add_weights();
    const auto library = code_.library_entry = find_file("wrapper.so");
    const auto blob = find_file("wrapper_weights.blob");
    const auto pickles = find_file("/weights_config.json");
    if (blob) read_blob(*blob);
    if (pickles) read_pickles(container_.entries[*pickles]);
    if (library) read_library(*library);
    for (const size_t index : weight_of_constant_) {
      Weight& weight = model_.weights[index];
      if (weight.views.empty() && weight.meta.opaque.empty() && weight.meta.layout.count() > 0)
        weight.content = Weight::Content::placeholder;
    }
    share_views_of_ties();
  }

 private:
  std::optional<size_t> find_file(std::string_view suffix) const {
    const std::string folder = fmt::format("{}{}/", kCompiledFolder, model_.name);
    std::optional<size_t> found;
    for (size_t i = 0; i < container_.entries.size(); ++i) {
      const std::string& name = container_.entries[i].name;
      if (!name.starts_with(folder) || !name.ends_with(suffix)) continue;
      if (found) fail_invalid("{}: {} holds more than one *{}", container_.name, printable(folder), suffix);
      found = i;
    }
    return found;
  }

  static Json read_document(const Entry& entry) {
    return parse_json(entry.read(limits::kJsonBytes), entry.bytes->name());
  }

  void read_metadata() {
    if (const auto entry = find_file("wrapper_metadata.json")) {
      const Json document = read_document(container_.entries[*entry]);
      reading_json(container_.entries[*entry].bytes->name(), [&] {
        for (const auto& [key, value] : to_object(document))
          code_.metadata[key] = value.is_string() ? to_text(value) : dump_json(value);
      });
    }
    const auto device = code_.metadata.find("AOTI_DEVICE_KEY");
    code_.device = device == code_.metadata.end() ? "cpu" : device->second;
  }

  /// Joins each constant to the exported program's weight of that name, or adds a weight for it.
  void add_weights() {
    std::unordered_map<std::string, size_t> known;
    for (size_t i = 0; i < model_.weights.size(); ++i) {
      known.emplace(model_.weights[i].name, i);
      model_.weights[i].takers = Takers::graph_only;
    }
    for (WrapperConstant& constant : constants_) {
      if (constant.meta.device.type.empty()) constant.meta.device.type = code_.device;
      if (constant.name.starts_with("_frozen_param"))
        constant.meta.opaque = "derived from other weights by freezing; compile with freezing off";
      const auto [found, is_new] = known.emplace(constant.name, model_.weights.size());
      if (is_new) {
        const WeightKind kind = constant.type == "Parameter" ? WeightKind::parameter
                                : constant.type == "Buffer"  ? WeightKind::buffer
                                                             : WeightKind::constant;
        model_.weights.push_back({.name = constant.name,
                                  .kind = kind,
                                  .takers = Takers::code_only,
                                  .meta = constant.meta,
                                  .expected_device = constant.meta.device});
      }
      Weight& weight = model_.weights[found->second];
      if (weight.takers == Takers::graph_only) weight.takers = Takers::all;
      if (!constant.meta.opaque.empty()) weight.meta.opaque = constant.meta.opaque;
      if (weight.meta.dtype != constant.meta.dtype || weight.meta.layout.shape != constant.meta.layout.shape) {
        weight.meta.opaque = "of one dtype or shape in the exported program and of another in the compiled code";
      }
      weight_of_constant_.push_back(found->second);
    }
  }

  /// The compiler keeps one name of a tie. The exported program shows the others, which must reach the same views.
  void share_views_of_ties() {
    std::multimap<size_t, const Weight*> compiled;
    for (const Weight& weight : model_.weights) {
      if (weight.takers != Takers::graph_only && weight.views.size() > 1)
        compiled.emplace(weight.views[0].storage, &weight);
    }
    for (Weight& weight : model_.weights) {
      if (weight.takers != Takers::graph_only || weight.views.empty()) continue;
      for (auto [mate, end] = compiled.equal_range(weight.views[0].storage); mate != end; ++mate) {
        if (!mate->second->views[0].layout.same_view(weight.views[0].layout)) continue;
        weight.views = mate->second->views;
        weight.takers = Takers::all;
      }
    }
  }

  /// The constants follow one another from `offset` in an entry.
  void add_views(WeightLocation view, size_t entry, uint64_t offset) {
    code_.weight_locations.push_back(view);
    for (size_t i = 0; i < constants_.size(); offset += constants_[i++].data_bytes) {
      Weight& weight = model_.weights[weight_of_constant_[i]];
      const Bytes bytes = slice(container_.entries[entry].bytes, offset, constants_[i].data_bytes);
      if (!weight.meta.opaque.empty()) {
        weight.raw.push_back(bytes);
        continue;
      }
      builder_.add_view(weight,
                        {builder_.storage_of_part(entry, offset, bytes), weight.meta.dtype, constants_[i].meta.layout});
    }
  }

  [[noreturn]] void fail_sum(const ByteSource& file, uint64_t found) const {
    fail_damaged("{}: the weights do not add up: the wrapper source lists {} bytes, and this file holds {}",
                 file.name(), total_bytes_, found);
  }

  void read_blob(size_t entry) {
    const ByteSource& blob = *container_.entries[entry].bytes;
    if (blob.size() != total_bytes_) fail_sum(blob, blob.size());
    add_views(WeightLocation::blob, entry, 0);
  }

  void read_library(size_t entry) {
    if (total_bytes_ == 0) return;
    const ByteSource& library = *container_.entries[entry].bytes;
    const auto symbols = find_elf_symbols(library, {kStartSymbol, kEndSymbol});
    if (symbols.size() != 2 || symbols.at(kEndSymbol) < symbols.at(kStartSymbol)) {
      fail_damaged("{}: the symbols that mark its weights are missing", library.name());
    }
    const uint64_t start = symbols.at(kStartSymbol);
    const uint64_t span = symbols.at(kEndSymbol) - start;
    // Appended weights leave their size and a magic number at the symbol, and end with that number.
    if (span == 2 * sizeof(uint64_t) &&
        library.read_string(start + 8, 8) == library.read_string(library.size() - 8, 8)) {
      const auto appended = load<uint64_t>(library.read_string(start, 8).data());
      if (appended != total_bytes_ + sizeof(uint64_t) || appended > library.size())
        fail_sum(library, appended - sizeof(uint64_t));
      return add_views(WeightLocation::appended, entry, library.size() - appended);
    }
    // A library with no weights holds one byte of filler, or the size of the blob.
    const bool holds_blob_size = span == sizeof(uint64_t) && find_file("wrapper_weights.blob") &&
                                 load<uint64_t>(library.read_string(start, 8).data()) == total_bytes_;
    if (holds_blob_size || (span <= 1 && span != total_bytes_)) return;
    if (span != total_bytes_) fail_sum(library, span);
    add_views(WeightLocation::library, entry, start);
  }

  void read_pickles(const Entry& config) {
    const Json document = read_document(config);
    std::unordered_map<std::string_view, Weight*> weights;
    for (const size_t index : weight_of_constant_) weights.emplace(model_.weights[index].name, &model_.weights[index]);
    reading_json(config.bytes->name(), [&] {
      if (!to_object(document).empty()) code_.weight_locations.emplace_back(WeightLocation::pickles);
      for (const auto& [name, record] : to_object(document)) {
        const auto found = weights.find(name);
        if (found == weights.end()) continue;
        Weight& weight = *found->second;
        const std::string path = std::string(kWeightsFolder) + to_text(record.at(0));
        if (!weight.meta.opaque.empty()) {
          weight.raw.push_back(container_.require(path).bytes);
          continue;
        }
        const TorchFile torch = read_torch_file(container_.require(path).bytes, builder_.audit());
        const auto tensor = as_tensor(*torch.pickle.root);
        Layout layout{to_integers(record.at(1)), to_integers(record.at(2)), to_integer(record.at(3))};
        if (!tensor || tensor->storage_id == nullptr || tensor->meta.dtype != weight.meta.dtype ||
            layout.shape != weight.meta.layout.shape) {
          builder_.reject(weight,
                          fmt::format("{} does not hold the tensor that the wrapper source lists", printable(path)));
        } else {
          builder_.add_view(weight, {builder_.storage_of_nested(container_.index.at(path), torch, *tensor),
                                     weight.meta.dtype, std::move(layout)});
        }
      }
    });
  }

  ArchiveBuilder& builder_;
  const Container& container_;
  Model& model_;
  CompiledCode& code_;
  std::vector<WrapperConstant> constants_;
  std::vector<size_t> weight_of_constant_;
  uint64_t total_bytes_ = 0;
};

}  // namespace

void read_compiled_weights(ArchiveBuilder& builder, Model& model) {
  PackageReader(builder, model, model.compiled.emplace()).read();
}

}  // namespace pt2kit
