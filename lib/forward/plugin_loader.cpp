#include "lib/forward/plugin_loader.h"

#include <dlfcn.h>

#include <cstdlib>

#include "formats/io/file.h"
#include "formats/support/fail.h"
#include "formats/support/limits.h"
#include "pt2kit/benchmark.h"

namespace pt2kit {
namespace {

Path plugin_path() {
  if (const char* chosen = secure_getenv("PT2KIT_FORWARD_PLUGIN"); chosen != nullptr && *chosen != '\0')
    return std::filesystem::absolute(chosen);
  Dl_info self{};
  if (dladdr(reinterpret_cast<void*>(&plugin_path), &self) == 0)
    fail_invalid("cannot tell where libpt2kit is; set PT2KIT_FORWARD_PLUGIN");
  return (parent_folder(self.dli_fname) / "libpt2kit_forward.so").lexically_normal();
}

/// The version of the libtorch in this process. Empty before 2.9, which cannot say.
std::string loaded_torch_version() {
  void* ask = dlsym(RTLD_DEFAULT, "aoti_torch_abi_version");
  if (ask == nullptr) return {};
  const uint64_t packed = reinterpret_cast<uint64_t (*)()>(ask)();
  return fmt::format("{}.{}.{}", packed >> 56, (packed >> 48) & 0xff, (packed >> 40) & 0xff);
}

const ForwardApi& load_plugin() {
  constexpr std::string_view kRemedy = "Run pt2-add-forward to build it for your PyTorch; see 'man pt2-run'";
  const Path path = plugin_path();
  if (std::error_code ignored; !std::filesystem::exists(path, ignored))
    fail_not_found("running a model needs the libtorch plug-in, and {} is not there. {}", path.string(), kRemedy);
  // The library is loaded globally, because a compiled package expects to find libtorch's symbols already in the
  // process.
  void* library = dlopen(path.c_str(), RTLD_LAZY | RTLD_GLOBAL);
  void* entry = library == nullptr ? nullptr : dlsym(library, "pt2kit_forward_api");
  if (entry == nullptr)
    fail_invalid("cannot load the libtorch plug-in: {}. {}", dlerror(), kRemedy);  // NOLINT(concurrency-mt-unsafe)
  const ForwardApi& api = *reinterpret_cast<const ForwardApi* (*)()>(entry)();
  if (api.version != kForwardApiVersion)
    fail_invalid("{} is for another version of pt2kit. {}", path.string(), kRemedy);
  // libtorch keeps its file names from one version to the next, but not the layout of its classes.
  if (const std::string loaded = loaded_torch_version(); !loaded.empty() && loaded != api.torch_version)
    fail_invalid("{} was built for PyTorch {}, and this is {}. {}", path.string(), api.torch_version, loaded, kRemedy);
  return api;
}

}  // namespace

Path runtime_to_preload() {
  const Path preload = plugin_path() += ".preload";
  if (std::error_code ignored; !std::filesystem::exists(preload, ignored)) return {};
  const Path runtime = open_bytes(preload)->read_all(limits::kNameBytes);
  void* loaded = runtime.empty() ? nullptr : dlopen(runtime.c_str(), RTLD_LAZY | RTLD_NOLOAD);
  if (loaded != nullptr) dlclose(loaded);
  return loaded != nullptr ? Path() : runtime;
}

const ForwardApi& forward_api() {
  static const ForwardApi& api = load_plugin();
  return api;
}

}  // namespace pt2kit
