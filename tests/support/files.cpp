#include "tests/support/files.h"

#include <algorithm>
#include <fstream>
#include <numeric>

#include "formats/checkpoint/safetensors.h"
#include "formats/numeric/cast.h"
#include "formats/support/text.h"
#include "formats/torch/records.h"
#include "formats/zip/zip_writer.h"
#include "lib/open/source.h"

namespace pt2kit::test {

DType dtype_named(const std::string& name) {
  const auto dtype = find_dtype(&DTypeInfo::name, name);
  if (!dtype) fail_invalid("no dtype {}", name);
  return *dtype;
}

std::string random_bytes(Random& random, size_t size) {
  std::string bytes;
  while (bytes.size() < size) append(bytes, random());
  bytes.resize(size);
  return bytes;
}

std::string random_values(Random& random, DType dtype, int64_t count) {
  std::string bytes = random_bytes(random, bytes_of(count, dtype));
  const NumberFormat format = info(component_of(dtype)).format;
  for (size_t i = 0; is_float_format(format) && i < bytes.size() / format.bytes; ++i) {
    if (is_nan(to_double(load_element(as_bytes(bytes).data(), i, format.bytes), format)))
      store_element(as_writable(bytes).data(), i, format.bytes, 1);
  }
  return bytes;
}

Layout random_layout(Random& random, const Shape& shape) {
  std::vector<size_t> order(shape.size());
  std::iota(order.begin(), order.end(), 0);
  std::shuffle(order.begin(), order.end(), random);
  Layout layout{shape, Shape(shape.size()), pick(random, 0, 1) * pick(random, 0, 9)};
  const bool has_gaps = pick(random, 0, 2) == 0;
  int64_t stride = 1;
  for (const size_t axis : order) {
    stride += has_gaps ? pick(random, 0, 1) : 0;
    layout.strides[axis] = stride;
    stride *= std::max<int64_t>(shape[axis], 1);
  }
  return layout;
}

std::vector<int64_t> offsets_of(const Layout& layout) {
  std::vector<int64_t> offsets{layout.offset};
  for (size_t axis = 0; axis < layout.shape.size(); ++axis) {
    std::vector<int64_t> next;
    for (const int64_t offset : offsets) {
      for (int64_t i = 0; i < layout.shape[axis]; ++i) next.push_back(offset + i * layout.strides[axis]);
    }
    offsets = std::move(next);
  }
  return offsets;
}

std::pair<Shape, Shape> random_box(Random& random, const Shape& whole) {
  Shape origin(whole.size());
  Shape shape = whole;
  for (size_t axis = 0; axis < whole.size(); ++axis) {
    if (random() % 3 == 0) continue;
    shape[axis] = random() % 30 == 0 ? 0 : pick(random, 1, whole[axis]);
    origin[axis] = pick(random, 0, whole[axis] - shape[axis]);
  }
  return {origin, shape};
}

std::vector<int64_t> positions_in_box(const Shape& whole, const Shape& origin, const Shape& shape) {
  Layout box{shape, Layout::row_major(whole).strides};
  for (size_t axis = 0; axis < whole.size(); ++axis) box.offset += origin[axis] * box.strides[axis];
  return offsets_of(box);
}

std::string gather(const std::string& storage, DType dtype, const Layout& layout) {
  std::string values;
  for (const int64_t offset : offsets_of(layout)) values.append(storage, bytes_of(offset, dtype), size_of(dtype));
  return values;
}

std::string changed_storage(Random& random, std::string storage, DType dtype, const Layout& layout, double density) {
  const std::vector<int64_t> offsets = offsets_of(layout);
  const std::string noise = random_bytes(random, bytes_of(layout.count(), dtype));
  const auto run = static_cast<size_t>(pick(random, 0, 2) == 0 ? row_length_of(layout.shape) : 1);
  const bool nudges = pick(random, 0, 1) == 0;
  bool chosen = false;
  for (size_t i = 0; i < offsets.size(); ++i) {
    if (i % run == 0) chosen = std::bernoulli_distribution(density)(random);
    const size_t at = bytes_of(offsets[i], dtype);
    if (chosen && nudges) storage[at] = static_cast<char>(storage[at] + (noise[i] < 0 ? -1 : 1));
    if (chosen && !nudges) storage.replace(at, size_of(dtype), noise, i * size_of(dtype), size_of(dtype));
  }
  return storage;
}

Path fixture(const std::string& name) {
  const char* folder = secure_getenv("PT2KIT_FIXTURES");
  return Path(folder != nullptr ? folder : PT2KIT_FIXTURES) / name;
}

std::string read_file(const Path& path) { return open_bytes(path)->read_all(UINT64_MAX); }

void write_file(const Path& path, const std::string& content) { std::ofstream(path, std::ios::binary) << content; }

TemporaryFolder::TemporaryFolder() {
  std::string pattern = std::filesystem::temp_directory_path() / "pt2kit-test-XXXXXX";
  if (mkdtemp(pattern.data()) == nullptr) fail_errno("create", pattern);
  path_ = pattern;
}

TemporaryFolder::~TemporaryFolder() {
  std::error_code ignored;
  std::filesystem::remove_all(path_, ignored);
}

void write_archive(const Path& path, const std::vector<TestWeight>& weights, const std::vector<std::string>& storages) {
  Json config = Json::object();
  Json values = Json::object();
  Json specs = Json::array();
  Json outputs = Json::array();  // So that the graph reads every weight.
  for (const TestWeight& weight : weights) {
    const Json meta = tensor_meta_record({weight.dtype, weight.layout, {}});
    add_member(config, weight.name,
               {{"path_name", fmt::format("weight_{}", weight.storage)},
                {"is_param", false},
                {"use_pickle", false},
                {"tensor_meta", meta}});
    add_member(values, weight.name, meta);
    outputs.push_back({{"as_tensor", {{"name", weight.name}}}});
    specs.push_back({{"buffer", {{"arg", {{"name", weight.name}}}, {"buffer_name", weight.name}}}});
  }
  const Json none = Json::array();
  const Json graph = {{"inputs", none}, {"outputs", outputs}, {"nodes", none}, {"tensor_values", values}};
  const Json program = {
      {"graph_module", {{"graph", graph}, {"signature", {{"input_specs", specs}, {"output_specs", none}}}}},
      {"range_constraints", Json::object()},
      {"schema_version", {{"major", 8}, {"minor", 14}}}};
  std::vector<std::pair<std::string, std::string>> files = {
      {"a/archive_format", "pt2"},
      {"a/models/model.json", dump_json(program)},
      {"a/data/sample_inputs/model.pt", ""},
      {"a/data/weights/model_weights_config.json", dump_json({{"config", config}})},
      {"a/data/constants/model_constants_config.json", R"({"config": {}})"}};
  for (size_t i = 0; i < storages.size(); ++i)
    files.emplace_back(fmt::format("a/data/weights/weight_{}", i), storages[i]);
  write_file(path, build_zip(files));
}

Path write_tensors(const Path& path, const std::vector<TestTensor>& tensors,
                   const std::map<std::string, std::string>& metadata) {
  std::vector<SafetensorsItem> items;
  std::string data;
  for (const TestTensor& tensor : tensors) {
    items.push_back({tensor.name, tensor.dtype, tensor.shape});
    data += tensor.data;
  }
  write_file(path, safetensors_header(items, metadata) + data);
  return path;
}

TestTensor random_floats(Random& random, const Shape& shape, float scale) {
  std::vector<float> values(static_cast<size_t>(element_count(shape)));
  for (float& value : values) value = std::normal_distribution<float>(0, scale)(random);
  return {"", DType::float32, shape, packed(values)};
}

Path write_lora(const Path& folder, const std::string& modules, TestTensor b, TestTensor a) {
  std::filesystem::create_directory(folder);
  write_file(folder / "adapter_config.json", dump_json({{"peft_type", "LORA"},

                                                        {"r", a.shape[0]},
                                                        {"lora_alpha", 0.75 * static_cast<double>(a.shape[0])}}));
  std::vector<TestTensor> tensors;
  for (const std::string_view module : split(modules, ',')) {
    a.name = fmt::format("{}.lora_A.weight", module);
    b.name = fmt::format("{}.lora_B.weight", module);
    tensors.insert(tensors.end(), {a, b});
  }
  write_tensors(folder / "adapter_model.safetensors", tensors);
  return folder;
}

Archive archive_at(const Path& path) { return read_archive(open_container(open_bytes(path), nullptr)); }

std::string values_in(const Path& path, const std::string& name) {
  Operation operation({});
  const TensorSet set = open_source(operation, locate(operation, path), {}, {}).set;
  const auto found = std::ranges::find(set.tensors, name, &NamedTensor::name);
  if (found == set.tensors.end()) fail_invalid("no tensor {}", name);
  std::string values(found->tensor.byte_count(), '\0');
  found->tensor.read({0, found->tensor.count()}, as_writable(values).data());
  std::vector<std::string> warnings;
  operation.finish(warnings);
  return values;
}

}  // namespace pt2kit::test
