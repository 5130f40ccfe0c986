// libFuzzer's entry points. $PT2KIT_FUZZ_TARGET names the target, and its seeds are written to $PT2KIT_FUZZ_CORPUS.

#include <algorithm>

#include "tests/fuzz/mutate_json.h"
#include "tests/fuzz/targets.h"

namespace pt2kit::test {
namespace {

const FuzzTarget* chosen_target = nullptr;

}  // namespace

// NOLINTBEGIN(readability-identifier-naming): libFuzzer fixes these names.
extern "C" {

size_t LLVMFuzzerMutate(char* data, size_t size, size_t max_size);

int LLVMFuzzerInitialize(int* /*count*/, char*** /*arguments*/) {
  const char* name = secure_getenv("PT2KIT_FUZZ_TARGET");
  const auto found = std::ranges::find(fuzz_targets(), name != nullptr ? name : "", &FuzzTarget::name);
  if (found == fuzz_targets().end()) fail_invalid("PT2KIT_FUZZ_TARGET names no target");
  chosen_target = &*found;
  if (const char* corpus = secure_getenv("PT2KIT_FUZZ_CORPUS")) {
    int number = 0;
    for (const std::string& seed : found->seeds()) write_file(Path(corpus) / fmt::format("seed-{}", number++), seed);
  }
  return 0;
}

int LLVMFuzzerTestOneInput(const char* data, size_t size) {
  chosen_target->run({data, size});
  return 0;
}

size_t LLVMFuzzerCustomMutator(char* data, size_t size, size_t max_size, unsigned seed) {
  Random random(seed);
  const std::string_view input(data, size);
  // Where there is much JSON, most changes to bytes would only test its parser.
  const bool is_mostly_json = std::ranges::count(input, '"') > std::ssize(input) / 50;
  if (!is_mostly_json || random() % 3 == 0) return LLVMFuzzerMutate(data, size, max_size);
  return mutate_json(random, std::string(input)).copy(data, max_size);
}
}
// NOLINTEND(readability-identifier-naming)

}  // namespace pt2kit::test
