#pragma once

// Small inputs made without PyTorch. The interop tests check the same code on files that PyTorch wrote.

#include <algorithm>
#include <random>

#include "formats/io/file.h"
#include "formats/pt2/archive.h"
#include "formats/support/fail.h"
#include "formats/tensor/tensor.h"

namespace pt2kit::test {

using Random = std::mt19937_64;

inline int64_t pick(Random& random, int64_t low, int64_t high) {
  return std::uniform_int_distribution<int64_t>(low, high)(random);
}
inline void flip_bit(Random& random, char& byte) { byte = static_cast<char>(byte ^ 1 << random() % 8); }
DType dtype_named(const std::string& name);
std::string random_bytes(Random& random, size_t size);
/// Random values with no NaN among them.
std::string random_values(Random& random, DType dtype, int64_t count);
/// A layout of `shape` in any order of dimensions, with gaps and an offset. No two elements share a place.
Layout random_layout(Random& random, const Shape& shape);
/// The offset of each element in row-major order, by the obvious loop.
std::vector<int64_t> offsets_of(const Layout& layout);
std::string gather(const std::string& storage, DType dtype, const Layout& layout);
/// The origin and the shape of a box inside `whole`. It often covers an axis whole, and is seldom empty.
std::pair<Shape, Shape> random_box(Random& random, const Shape& whole);
/// The row-major positions of a box's elements in the whole tensor, by the obvious loop.
std::vector<int64_t> positions_in_box(const Shape& whole, const Shape& origin, const Shape& shape);
/// Changes about `density` of the elements, or of the rows, to neighbouring or to random values.
std::string changed_storage(Random& random, std::string storage, DType dtype, const Layout& layout, double density);

template <typename T>
std::string packed(const std::vector<T>& values) {
  return {reinterpret_cast<const char*>(values.data()), values.size() * sizeof(T)};
}

Path fixture(const std::string& name);
std::string read_file(const Path& path);
void write_file(const Path& path, const std::string& content);

class TemporaryFolder {
 public:
  TemporaryFolder();
  TemporaryFolder(const TemporaryFolder&) = delete;
  TemporaryFolder& operator=(const TemporaryFolder&) = delete;
  ~TemporaryFolder();

  Path operator/(const std::string& name) const { return path_ / name; }

 private:
  Path path_;
};

struct TestWeight {
  std::string name;
  DType dtype;
  Layout layout;
  size_t storage;
};

void write_archive(const Path& path, const std::vector<TestWeight>& weights, const std::vector<std::string>& storages);

struct TestTensor {
  std::string name;
  DType dtype;
  Shape shape;
  std::string data;
};

Path write_tensors(const Path& path, const std::vector<TestTensor>& tensors,
                   const std::map<std::string, std::string>& metadata = {});

/// Float32 values of about `scale`, with no name yet.
TestTensor random_floats(Random& random, const Shape& shape, float scale = 1);
/// A PEFT folder that adds `0.75 * b @ a` to `MODULE.weight`, for each of a list with commas.
Path write_lora(const Path& folder, const std::string& modules, TestTensor b, TestTensor a);

/// It holds no lock.
Archive archive_at(const Path& path);

/// The row-major bytes of one tensor of an archive or checkpoint, after checking the CRCs of what that reads.
std::string values_in(const Path& path, const std::string& name);

/// The message of the Error that `work` throws, or "no error".
template <typename Work>
std::string error_of(const Work& work) {
  try {
    work();
  } catch (const Error& error) {
    return error.what();
  }
  return "no error";
}

}  // namespace pt2kit::test
