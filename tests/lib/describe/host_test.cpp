#include "lib/describe/host.h"
#include "formats/support/text.h"
#include "tests/support/check.h"
#include "tests/support/files.h"

namespace pt2kit::test {
namespace {

/// What a host lacks for a package whose library is this very program.
std::string lacks(const Host& host, const std::map<std::string, std::string>& metadata,
                  const std::string& kernel = "k.cubin") {
  Archive archive;
  archive.container.entries.push_back(
      {.name = "data/aotinductor/model/" + kernel, .bytes = open_bytes("/proc/self/exe")});
  Model model{.name = "model"};
  model.compiled = {.metadata = metadata,
                    .device = metadata.contains("AOTI_COMPUTE_CAPABILITY") ? "cuda" : "cpu",
                    .library_entry = 0};
  VerifyReport report;
  check_host(archive, model, host, report);
  std::vector<std::string> problems;
  for (const Finding& finding : report.findings) problems.push_back(finding.problem);
  return join(problems, "; ");
}

TEST_CASE("a host needs each part of the instruction set, and each version of the system's libraries") {
  Host host = this_host({}, {});
  host.cpu_features = "fma f16c avx2 avx512f avx512dq avx512vl avx512bw";
  CHECK(lacks(host, {{"AOTI_CPU_ISA", "AVX512"}}).empty());
  check_mentions(lacks(host, {{"AOTI_CPU_ISA", "AVX512 AVX512_VNNI AMX_TILE"}}), "lacks avx512_vnni, amx_tile");
  host.library_versions["libc.so.6"] = {"GLIBC_2.2.5", "GLIBC_2.10", "GLIBC_2.9", "GLIBC_PRIVATE"};
  check_mentions(lacks(host, {}), "of libc.so.6, and this machine has GLIBC_2.10");
}

TEST_CASE("a GPU runs the cubins of its own generation, and before Hopper the PTX of any earlier one") {
  const auto runs = [](const char* compiled, int found, const char* kernel = "k.cubin") {
    Host host = this_host({}, {});
    host.gpu_capability = [found] { return found; };
    return lacks(host, {{"AOTI_COMPUTE_CAPABILITY", compiled}}, kernel).empty();
  };
  CHECK(runs("90", 90));
  CHECK(runs("80", 86));
  CHECK(runs("80", 90, "k.fatbin"));
  CHECK_FALSE(runs("86", 80));
  CHECK_FALSE(runs("80", 90));
  CHECK_FALSE(runs("90", 100, "k.fatbin"));
}

}  // namespace

}  // namespace pt2kit::test
