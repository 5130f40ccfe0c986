#include "lib/describe/host.h"

#include <dlfcn.h>
#include <link.h>
#include <sys/utsname.h>
#include <algorithm>
#include <cstring>

#include "formats/io/file.h"
#include "formats/pt2/compiled/elf.h"
#include "formats/support/machine.h"
#include "formats/support/text.h"
#include "gpu/accelerator.h"
#include "lib/describe/checks.h"

namespace pt2kit {
namespace {

constexpr std::string_view kCompileHere = "compile it on a machine like this one";

/// The path at which the loader finds one of the system's libraries, or an empty path.
Path system_library(const char* name) {
  const std::unique_ptr<void, int (*)(void*)> library(dlopen(name, RTLD_LAZY), dlclose);
  link_map* map = nullptr;
  return library && dlinfo(library.get(), RTLD_DI_LINKMAP, static_cast<void*>(&map)) == 0 ? Path(map->l_name) : Path();
}

/// The features of the CPU that a word of Inductor's name for an instruction set stands for.
std::vector<std::string> features_for(const std::string& word) {
  const std::map<std::string, std::vector<std::string>> known = {
      {"invalid_vec_isa", {}},
      {"avx2", {"avx2", "fma", "f16c"}},
      {"avx512", {"avx512f", "avx512dq", "avx512vl", "avx512bw"}},
      {"amx_tile", {"amx_tile", "amx_bf16", "amx_int8"}},
      {"neon", {"asimd"}},
      {"sve256", {"sve"}},
      {"zvector", {"vx"}},
      {"vsx", {}}};
  return known.contains(word) ? known.at(word) : std::vector{word};
}

bool is_newer(const std::string& a, const std::string& b) { return strverscmp(a.c_str(), b.c_str()) > 0; }

class HostCheck {
 public:
  HostCheck(const Archive& archive, const Model& model, const CompiledCode& code, const Host& host,
            VerifyReport& report)
      : archive_(archive), model_(model), code_(code), host_(host), report_(report) {}

  void run() {
    const ByteSource* library =
        code_.library_entry ? archive_.container.entries[*code_.library_entry].bytes.get() : nullptr;
    if (const std::string platform = setting("AOTI_PLATFORM"); !platform.empty() && platform != "linux")
      return lacks(platform, "this machine runs linux");
    if (library == nullptr)
      return add_finding(report_, false, model_.name, "it holds only source, which PyTorch compiles as it loads",
                         "this machine then needs CMake and a compiler");
    for (const std::string& machine : {setting("AOTI_MACHINE"), elf_machine(*library)}) {
      if (!machine.empty() && machine != host_.machine) return lacks(machine, "this machine is " + host_.machine);
    }
    check_instructions();
    check_libraries(*library);
    if (code_.device == "cuda") check_gpu();
    if (code_.device != "cuda" && code_.device != "cpu")
      lacks("the device " + code_.device, "pt2kit knows only cpu and cuda");
  }

 private:
  std::string setting(const std::string& key) const {
    return code_.metadata.contains(key) ? code_.metadata.at(key) : "";
  }

  void lacks(std::string_view need, std::string_view fact, std::string_view remedy = kCompileHere) {
    add_fault(report_, model_.name, printable(fmt::format("its compiled code needs {}, and {}", need, fact)), remedy);
  }

  void check_instructions() {
    const std::string set = setting("AOTI_CPU_ISA");
    std::vector<std::string> missing;
    for (const std::string_view word : split(set, ' ')) {
      for (const std::string& feature : features_for(lower_case(word))) {
        if (!feature.empty() && !is_word_of(host_.cpu_features, feature)) missing.push_back(feature);
      }
    }
    if (!missing.empty()) lacks("the instructions " + set, "this CPU lacks " + join(missing, ", "));
  }

  void check_libraries(const ByteSource& library) {
    // Only the newest version of each family, such as GLIBCXX, is worth a line.
    std::map<std::pair<std::string, std::string>, std::string> missing;
    for (const auto& [file, version] : elf_versions_needed(library)) {
      if (!host_.library_versions.contains(file) || host_.library_versions.at(file).contains(version)) continue;
      std::string& newest = missing[{file, version.substr(0, version.rfind('_') + 1)}];
      if (is_newer(version, newest)) newest = version;
    }
    for (const auto& [family, version] : missing) {
      const auto& [file, prefix] = family;
      std::string newest;
      for (const std::string& known : host_.library_versions.at(file)) {
        const bool is_numbered =
            known.starts_with(prefix) && known.find_first_not_of("0123456789.", prefix.size()) == std::string::npos;
        if (is_numbered && is_newer(known, newest)) newest = known;
      }
      lacks(fmt::format("{} of {}", version, file),
            newest.empty() ? "this machine lacks it" : "this machine has " + newest,
            "compile it on a system as old as this one");
    }
  }

  /// The driver compiles PTX for any later GPU.
  bool has_ptx() const {
    return std::ranges::any_of(archive_.container.entries, [&](const Entry& entry) {
      return entry.name.starts_with(fmt::format("{}{}/", kCompiledFolder, model_.name)) &&
             (entry.name.ends_with(".fatbin") || entry.name.ends_with(".ptx"));
    });
  }

  void check_gpu() {
    constexpr int64_t kHopper = 90;  // From this capability on, Triton compiles for one GPU exactly.
    const int64_t wanted = parse_integer(setting("AOTI_COMPUTE_CAPABILITY")).value_or(0);
    const auto dotted = [](int64_t capability) { return fmt::format("{}.{}", capability / 10, capability % 10); };
    const std::string need = wanted == 0 ? "a GPU" : "a GPU of compute capability " + dotted(wanted);
    try {
      const int found = host_.gpu_capability();
      const bool runs = found == wanted || wanted == 0 ||
                        (found > wanted && wanted < kHopper && (found / 10 == wanted / 10 || has_ptx()));
      if (!runs) lacks(need, "this one has " + dotted(found));
    } catch (const Error& error) {
      if (error.kind() != ErrorKind::device) throw;
      const std::string_view reason = error.what();
      lacks(need, reason.substr(0, reason.find(". ")), "run it on a machine that has one");
    }
  }

  const Archive& archive_;
  const Model& model_;
  const CompiledCode& code_;
  const Host& host_;
  VerifyReport& report_;
};

}  // namespace

Host this_host(const Path& runtime, const Device& gpu) {
  utsname system{};
  uname(&system);
  Host host{.machine = system.machine, .cpu_features = cpu_features(), .gpu_capability = [gpu] {
              return cuda_capability(gpu.is_cuda() && gpu.index >= 0 ? gpu.ordinal() : current_cuda_index());
            }};
  for (const std::string name : {"libc.so.6", "libm.so.6", "libgcc_s.so.1", "libstdc++.so.6"}) {
    const Path path = name == "libstdc++.so.6" && !runtime.empty() ? runtime : system_library(name.c_str());
    host.library_versions[name] = path.empty() ? std::set<std::string>() : elf_versions_defined(*open_bytes(path));
  }
  return host;
}

void check_host(const Archive& archive, const Model& model, const Host& host, VerifyReport& report) {
  if (model.compiled) HostCheck(archive, model, *model.compiled, host, report).run();
}

}  // namespace pt2kit
