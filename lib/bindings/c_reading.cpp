// The C interface's reader of tensors.
#include "formats/io/json.h"
#include "lib/bindings/c_calls.h"
#include "lib/open/weight_reader.h"

using namespace pt2kit::c_calls;

struct pt2kit_reader {  // NOLINT(readability-identifier-naming): the C header names it.
  pt2kit::WeightReader reader;
};

pt2kit_reader* pt2kit_reader_open(const char* source, uint64_t entry) {
  return or_failure([&] { return new pt2kit_reader{pt2kit::WeightReader(not_null(source), entry)}; });
}

char* pt2kit_reader_describe(const pt2kit_reader* reader) {
  return or_failure([&] { return c_text(pt2kit::dump_json(not_null(reader)->reader.describe())); });
}

int pt2kit_reader_read(pt2kit_reader* reader, size_t index, int64_t first, int64_t count, void* out, size_t out_bytes) {
  const auto work = [&] {
    not_null(reader)->reader.read(index, {first, count}, {static_cast<std::byte*>(not_null(out)), out_bytes});
    return 0;
  };
  return or_failure(work, -1);
}

void pt2kit_reader_free(pt2kit_reader* reader) { delete reader; }
