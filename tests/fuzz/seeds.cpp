#include "tests/fuzz/seeds.h"

#include <elf.h>

#include "formats/zip/zip_reader.h"
#include "formats/zip/zip_writer.h"
#include "tests/fuzz/bundle.h"
#include "tests/support/files.h"

namespace pt2kit::test {
namespace {

std::vector<std::string> read_fixtures(const std::vector<std::string>& names) {
  std::vector<std::string> contents;
  for (const std::string& name : names) contents.push_back(read_file(fixture(name)));
  return contents;
}

/// The least ELF library that marks `data` as AOTInductor marks its weights.
std::string library_holding(const std::string& data) {
  using namespace std::string_literals;
  const std::string names = "\0_binary_constants_bin_start\0_binary_constants_bin_end\0"s;
  constexpr uint64_t kAddress = 0x1000;
  const std::string symbols =
      packed<Elf64_Sym>({{},
                         {1, 0, 0, 1, kAddress, 0},
                         {static_cast<Elf64_Word>(names.rfind("_binary")), 0, 0, 1, kAddress + data.size(), 0}});
  const uint64_t data_at = sizeof(Elf64_Ehdr) + 4 * sizeof(Elf64_Shdr);
  const uint64_t names_at = data_at + data.size();
  Elf64_Ehdr header{{ELFMAG0, ELFMAG1, ELFMAG2, ELFMAG3, ELFCLASS64, ELFDATA2LSB},
                    ET_DYN,
                    EM_X86_64,
                    EV_CURRENT,
                    0,
                    0,
                    sizeof(Elf64_Ehdr),
                    0,
                    sizeof(Elf64_Ehdr),
                    0,
                    0,
                    sizeof(Elf64_Shdr),
                    4,
                    0};
  return packed<Elf64_Ehdr>({header}) +
         packed<Elf64_Shdr>({{},
                             {0, SHT_PROGBITS, 0, kAddress, data_at, data.size(), 0, 0, 0, 0},
                             {0, SHT_STRTAB, 0, 0, names_at, names.size(), 0, 0, 0, 0},
                             {0, SHT_DYNSYM, 0, 0, names_at + names.size(), symbols.size(), 2, 0, 0, 0}}) +
         data + names + symbols;
}

constexpr const char* kInputChecks = R"source(
in_spec_ = R"([1, {"type": "dict", "context": "[\"x\"]", "children_spec": [{"type": null}]}])";
int32_t arg0_1_expected_dtype = aoti_torch_dtype_float32();
if (arg0_1_size[0] > 64) {
if (1 != arg0_1_stride[1]) {
int64_t s0 = arg0_1_size[0];
assert_size_stride(arg0_1, {s0, 2L}, {1L, 2L*s0}, "input");
)source";

std::string constant_lines(int row, std::string_view name, std::string_view shape, std::string_view strides,
                           int bytes) {
  std::string lines;
  for (const std::string& field : std::initializer_list<std::string>{
           fmt::format("original_fqn = \"{}\"", name), "dtype = static_cast<int32_t>(cached_torch_dtype_float32)",
           "device_type = cached_torch_device_type_cpu", "offset = 0", fmt::format("data_size = {}", bytes),
           "from_folded = false", "type = static_cast<int32_t>(torch::aot_inductor::ConstantType::Parameter)",
           fmt::format("shape = {{{}}}", shape), fmt::format("stride = {{{}}}", strides),
           "layout = static_cast<int32_t>(cached_torch_layout_strided)"}) {
    lines += fmt::format("  constants_info_[{}].{};\n", row, field);
  }
  return lines;
}

}  // namespace

std::vector<std::string> zip_seeds() {
  std::vector<std::string> seeds = read_fixtures({"saved/deflated.zip", "saved/tensor.pt", "older/torch-2.6.pt2"});
  seeds.push_back(build_zip({{"a/archive_format", "pt2"}, {"a/b", ""}}));
  return seeds;
}

std::vector<std::string> archive_seeds() {
  std::vector<std::string> seeds = read_fixtures({"older/torch-2.6.pt2", "older/torch-2.8.pt2", "older/torch-2.9.pt2",
                                                  "jagged.pt2", "demo/ranker.pt2", "saved/branches.pt2", "v1/xl.pt2"});
  for (std::string& seed : seeds) seed = bundle_of_zip(seed);
  return seeds;
}

std::vector<std::string> safetensors_seeds() {
  std::vector<std::string> seeds = read_fixtures({"v1/rows.safetensors", "v1/new.safetensors", "v1/shard.safetensors"});
  for (const std::string& file : std::vector(seeds)) {
    seeds.push_back(file.substr(sizeof(uint64_t)).insert(load<uint64_t>(file.data()), kBundleMagic));
  }
  return seeds;
}

std::vector<std::string> pickle_seeds() {
  std::vector<std::string> seeds = read_fixtures({"saved/stream.pt"});
  const auto add_pickles = [&](const std::string& zip) {
    if (!looks_like_zip(zip)) return;
    for (const Entry& entry : read_zip(memory_bytes("zip", zip)).entries) {
      if (entry.name.ends_with("/data.pkl")) seeds.push_back(entry.read(UINT64_MAX));
    }
  };
  add_pickles(read_file(fixture("saved/training.pt")));
  for (const char* name : {"older/torch-2.8.pt2", "jagged.pt2", "demo/ranker.pt2"}) {
    for (const Entry& entry : read_zip(open_bytes(fixture(name))).entries) add_pickles(entry.read(UINT64_MAX));
  }
  return seeds;
}

// A real package is a megabyte of machine code, which no mutation would get through. These have its layout alone.
std::vector<std::string> package_seeds() {
  const std::string folder = "a/data/aotinductor/model/";
  const std::string common =
      bundle_entry("a/archive_format", "pt2") +
      bundle_entry(folder + "x.wrapper_metadata.json", R"({"AOTI_DEVICE_KEY": "cpu", "AOTI_CPU_ISA": "AVX2"})") +
      bundle_entry(folder + "x.wrapper.cpp", "  inputs_info_[0].name = \"arg0_1\";\n" +
                                                 constant_lines(0, "head.weight", "4, 6", "1, 4", 128) +
                                                 constant_lines(1, "head.bias", "12", "1", 64) +
                                                 "  outputs_info_[0].name = \"output0\";\n" + kInputChecks);
  const std::string weights(192, '\1');
  const auto library = [&](const std::string& data, const std::string& appended = {}) {
    return bundle_entry(folder + "x.wrapper.so", library_holding(data) + appended);
  };
  const std::string magic = packed<uint64_t>({0x1234});
  return {
      common + library(weights),
      common + library(packed<uint64_t>({weights.size() + magic.size()}) + magic, weights + magic),
      common + library(packed<uint64_t>({weights.size()})) + bundle_entry(folder + "x.wrapper_weights.blob", weights),
      common + library(weights) +
          bundle_entry(folder + "weights_config.json", R"({"head.bias": ["weight_0", [12], [1], 0]})") +
          bundle_of_zip(build_zip({{"a/data/weights/weight_0", read_file(fixture("saved/tensor.pt"))}}))};
}

std::vector<std::string> packed_seeds() {
  return read_fixtures(
      {"v1/packed.safetensors", "v4/packed.safetensors", "v5/carrying.safetensors", "v3/undo.safetensors"});
}

std::vector<std::string> journal_seeds() {
  return read_fixtures({"v1/interrupted.pt2.pt2-journal", "v2/interrupted.pt2.pt2-journal"});
}

std::vector<std::string> graph_seeds() {
  std::vector<std::string> seeds;
  for (const char* name : {"demo/ranker.pt2", "saved/branches.pt2", "saved/torchao.pt2", "older/torch-2.8.pt2"}) {
    const Archive archive = archive_at(fixture(name));
    seeds.push_back(archive.container.require(archive.models[0].graph_entry).read(UINT64_MAX));
  }
  return seeds;
}

std::vector<std::string> subclass_seeds() { return {bundle_of_zip(read_file(fixture("saved/torchao.pt2")))}; }

std::vector<std::string> distcp_seeds() { return {bundle_of_folder(fixture("saved/distcp"))}; }

std::vector<std::string> xor_seeds() { return {bundle_of_folder(fixture("saved/xor"))}; }

std::vector<std::string> channel_seeds() {
  return {bundle_of_folder(fixture("v1/channel")), bundle_of_folder(fixture("v6/channel")),
          bundle_of_folder(fixture("v6/sharded/channel"))};
}

std::vector<std::string> shards_seeds() {
  return {bundle_of_folder(fixture("v2/interrupted")), bundle_of_folder(fixture("v2/versioned")),
          bundle_of_folder(fixture("v5/interrupted"))};
}

std::vector<std::string> replica_seeds() { return {bundle_of_folder(fixture("v6/replica"))}; }

// Each is a kind of URL, and the replies in turn.
std::vector<std::string> http_seeds() {
  const auto reply = [](std::string_view status, std::string_view body = {}) {
    return bundle_entry(
        "", fmt::format("HTTP/1.1 {}\r\nConnection: close\r\nETag: \"1\"\r\nContent-Length: {}\r\n\r\n{}", status,
                        body.size(), body));
  };
  const std::string file = read_file(fixture("v1/rows.safetensors"));
  const std::string range =
      reply(fmt::format("206 OK\r\nContent-Range: bytes 0-{}/{}", file.size() - 1, file.size()), file);
  const std::string redirect = reply("302 Found\r\nLocation: /moved.safetensors\r\nX-Linked-Size: 9");
  const std::string absent = reply("404 Not Found", "<Error><Code>NoSuchKey</Code></Error>");
  const auto listing = [&](std::string_view items) {
    return reply("200 OK", fmt::format("<ListBucketResult>{}</ListBucketResult>", items));
  };
  return {
      "w" + redirect + range,
      "w" + reply("200 OK", file),
      "h" + redirect + range +
          reply("200 OK", R"({"sha": "ab", "siblings": [{"rfilename": "m.safetensors"}, {"rfilename": "a/b"}]})") +
          redirect + range,
      "c" +
          reply("200 OK",
                R"({"AccessKeyId": "a", "SecretAccessKey": "b", "Token": "c", "Expiration": "2099-01-01T00:00:00Z"})") +
          range,
      "r" +
          reply("200 OK",
                "<a><AssumeRoleWithWebIdentityResult><Credentials><AccessKeyId>a</AccessKeyId><SecretAccessKey>b</"
                "SecretAccessKey>"
                "<SessionToken>c</SessionToken><Expiration>2099-01-01T00:00:00.5+01:00</Expiration></Credentials></"
                "AssumeRoleWithWebIdentityResult></a>") +
          range,
      "s" + reply("301 Moved\r\nx-amz-bucket-region: eu-west-1") + range,
      "l" +
          listing("<Contents><Key>a/b%20c</Key><Size>4</Size></Contents><IsTruncated>true</"
                  "IsTruncated><NextContinuationToken>t</NextContinuationToken>") +
          listing("<CommonPrefixes><Prefix>a/d/</Prefix></CommonPrefixes>") + absent};
}

}  // namespace pt2kit::test
