// Each target feeds one parser, and then the commands that rely on what that parser has validated.

#include "tests/fuzz/targets.h"

#include <fcntl.h>

#include <array>

#include "formats/checkpoint/checkpoint.h"
#include "formats/journal/recovery.h"
#include "formats/packed/packed_file.h"
#include "formats/pt2/compiled/wrapper_inputs.h"
#include "formats/pt2/graph/program_text.h"
#include "formats/pt2/sample_inputs.h"
#include "formats/zip/zip_writer.h"
#include "pt2kit/diff.h"
#include "pt2kit/externalize.h"
#include "pt2kit/resident_model.h"
#include "pt2kit/verify.h"
#include "tests/fuzz/bundle.h"
#include "tests/fuzz/folder_targets.h"
#include "tests/fuzz/http_target.h"
#include "tests/fuzz/model_target.h"
#include "tests/fuzz/seeds.h"
#include "tests/fuzz/workspace.h"
#include "tests/support/files.h"

namespace pt2kit::test {
namespace {

bool fuzz_zip(std::string_view input) {
  return succeeds([&] {
    CrcAudit audit;
    const ZipIndex zip = read_zip(memory_bytes("zip", std::string(input)), &audit);
    for (const Entry& entry : zip.entries) {
      succeeds([&] { entry.read(kLargestJobBytes); });
      if (!entry.compressed) succeeds([&] { crc_fields(*zip.file, entry); });
    }
    Job job(kSerial);
    succeeds([&] { audit.find_damage(job); });
    succeeds([&] { container_of(zip); });
    succeeds([&] { read_torch_file(zip); });
  });
}

/// The input is a bundle.
bool fuzz_archive(std::string_view input) {
  const Path path = scratch("in.pt2");
  const Path out = scratch("out.pt2");
  if (!succeeds([&] { saved_as("in.pt2", zip_of_bundle(input)); })) return false;
  InspectReport report;
  const bool opened = read_as_source(path, report);
  if (!is_small(report)) return true;
  succeeds([&] { verify(path, {.strict = true, .device = "cuda", .host = true}, kSerial); });
  if (!opened) return false;
  const auto check_output = [&](const auto& write) {
    if (succeeds(write))
      require(succeeds([&] { diff(path, out, {}, kSerial); }) || succeeds([&] { inspect(out); }),
              "an archive that we write opens again");
  };
  MaterializeOptions to_gpu;
  to_gpu.device = "cuda";
  check_output([&] { materialize(path, out, to_gpu, kSerial); });
  check_output([&] { externalize(path, out, {.min_bytes = 1}, kSerial); });
  succeeds([&] { ResidentModel(path, {}, kSerial).stats(); });
  DeltaOptions anything{.ignore_unknown = true, .max_change = 1};
  anything.saturate = anything.allow_nan = true;
  anything.allow = {"unread", "unused-tensors", "unknown-base"};
  if (succeeds([&] { apply_delta_in_place(path, {scratch("extracted")}, anything, kSerial); }))
    require(succeeds([&] { inspect(path); }), "an archive opens after an in-place update");
  return true;
}

void fit_small_inputs(const std::vector<InputPort>& ports) {
  std::vector<GivenInput> inputs;
  for (const InputPort& port : ports) inputs.push_back({DType::float32, Shape(port.sizes.size(), 2)});
  fit_inputs(ports, inputs);
}

bool fuzz_package(std::string_view input) {
  succeeds([&] { fit_small_inputs(parse_wrapper_inputs(input, {"arg0_1"})); });
  return fuzz_archive(input);
}

bool fuzz_graph(std::string_view input) {
  return succeeds([&] {
    const std::shared_ptr<const Program> program =
        read_program(*memory_bytes("graph", std::string(input)), std::nullopt);
    for (const Graph& graph : program->graphs) succeeds([&] { graph_listing(*program, graph); });
    succeeds([&] { symbol_ranges(*program); });
    succeeds([&] { fit_small_inputs(input_ports(*program)); });
    weights_feeding(*program, [](const Node& /*node*/, const Argument& /*argument*/) { return true; });
  });
}

void apply_to_fixture(const Path& delta) {
  succeeds([&] { check_delta(fixture("v1/old.pt2"), {delta}, {}, kSerial); });
  static const ResidentModel model(fixture("v1/old.pt2"), {}, kSerial);
  succeeds([&] { model.prepare({delta}); });
}

/// The input is a file, or a header and its data on either side of the bundle mark, so that the header may grow.
bool fuzz_safetensors(std::string_view input) {
  std::string file(input);
  if (const size_t mark = file.find(kBundleMagic); mark != std::string::npos)
    file = packed<uint64_t>({mark}) + file.erase(mark, kBundleMagic.size());
  const Path path = saved_as("in.safetensors", file);
  InspectReport report;
  const bool opened = read_as_source(path, report);
  apply_to_fixture(path);
  return opened;
}

/// The input is a data.pkl, or a whole file in the format before PyTorch 1.6.
bool fuzz_pickle(std::string_view input) {
  std::string file(input);
  if (!is_torch_stream(input)) {
    Pickle pickle;
    if (!succeeds([&] { pickle = read_pickle(input); })) return false;
    if (std::string written; succeeds([&] { written = write_pickle(pickle); })) {
      std::string_view rest = written;
      require(succeeds([&] { read_pickle(rest); }) && rest.empty(), "a pickle that we write reads again");
    }
    std::vector<std::pair<std::string, std::string>> files{{"a/data.pkl", file}, {"a/version", "3\n"}};
    for (int key = 0; key < 6; ++key) files.emplace_back(fmt::format("a/data/{}", key), std::string(512, '\1'));
    file = build_zip(files);
  }
  InspectReport report;
  read_as_source(saved_as("in.pt", file), report);
  succeeds([&] {
    SampleInputs inputs(memory_bytes("inputs", file));
    for (size_t i = 0; i < inputs.count(); ++i) {
      inputs.set_device(i, {"cuda", 1});
      if (!inputs.has_data(i) && inputs.meta(i).layout.extent() < 4096) inputs.set_zeros(i);
    }
    inputs.write();
  });
  return true;
}

bool fuzz_packed(std::string_view input) {
  const Path path = saved_as("in.safetensors", input);
  succeeds([&] { inspect(path, {}, kSerial); });
  apply_to_fixture(path);
  // The hashes would keep nearly every payload from the decoder.
  return succeeds([&] {
    InputFiles files;
    const TensorSet set = open_checkpoint(path, {{files}});
    if (!is_packed_delta(set)) fail_invalid("not packed");
    const PackedDelta delta = read_packed_delta(set);
    for (const PackedTensor& tensor : delta.tensors) {
      for (const PackedChunk& chunk : tensor.chunks) {
        for (const Payload& payload : chunk.payloads) {
          const std::string bytes = delta.payloads->read_string(payload.offset, payload.size);
          succeeds([&] { decode_chunk(tensor.dtype, payload.mode, bytes, tensor.range_of(chunk.index).count); });
        }
      }
    }
  });
}

bool fuzz_journal(std::string_view input) {
  static const std::string interrupted = read_file(fixture("v1/interrupted.pt2"));
  bool recovered = false;
  for (const std::string& journal : {std::string(input), with_mended_crcs(std::string(input))}) {
    const Path archive = saved_as("live.pt2", interrupted);
    const Path log = saved_as("live.pt2.pt2-journal", journal);
    recovered = succeeds([&] { recover(File::open(archive, O_RDWR), log); });
    require(recovered || read_file(archive) == interrupted, "a journal that is refused changes nothing");
    succeeds([&] { inspect(archive, {}, kSerial); });
  }
  return recovered;
}

constexpr auto kTargets = std::to_array<FuzzTarget>({
    {"zip", &fuzz_zip, &zip_seeds},
    {"archive", &fuzz_archive, &archive_seeds},
    {"safetensors", &fuzz_safetensors, &safetensors_seeds},
    {"pickle", &fuzz_pickle, &pickle_seeds},
    {"package", &fuzz_package, &package_seeds},
    {"packed", &fuzz_packed, &packed_seeds},
    {"journal", &fuzz_journal, &journal_seeds},
    {"graph", &fuzz_graph, &graph_seeds},
    {"subclass", &fuzz_archive, &subclass_seeds},
    {"distcp", &fuzz_distcp, &distcp_seeds},
    {"xor", &fuzz_xor, &xor_seeds},
    {"channel", &fuzz_channel, &channel_seeds},
    {"shards", &fuzz_shards, &shards_seeds},
    {"replica", &fuzz_replica, &replica_seeds},
    {"model", &fuzz_model, &model_seeds},
    {"quantized", &fuzz_model, &quantized_seeds},
    {"http", &fuzz_http, &http_seeds},
});

}  // namespace

std::span<const FuzzTarget> fuzz_targets() { return kTargets; }

}  // namespace pt2kit::test
