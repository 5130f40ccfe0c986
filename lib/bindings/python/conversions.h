#pragma once

// Python's objects as the arguments of the C interface, and its results as Python's objects. Only the limited API is
// used, so one build serves every Python from 3.10 on.

#define PY_SSIZE_T_CLEAN
#define Py_LIMITED_API 0x030a0000  // NOLINT(readability-identifier-naming)
#include <Python.h>

#include <memory>
#include <optional>
#include <vector>

#include "lib/bindings/dlpack.h"
#include "pt2kit/pt2kit.h"

namespace pt2kit_python {

using Reference = std::unique_ptr<PyObject, decltype([](PyObject* object) { Py_DecRef(object); })>;

/// Each kind of handle is a capsule of its own name, so that one kind cannot be passed for another.
template <typename Handle>
inline constexpr const char* kCapsuleName = nullptr;
template <>
inline constexpr const char* kCapsuleName<pt2kit_model> = "pt2kit.model";
template <>
inline constexpr const char* kCapsuleName<pt2kit_delta> = "pt2kit.delta";
template <>
inline constexpr const char* kCapsuleName<pt2kit_part> = "pt2kit.part";
template <>
inline constexpr const char* kCapsuleName<pt2kit_lease> = "pt2kit.lease";
template <>
inline constexpr const char* kCapsuleName<pt2kit_loan> = "pt2kit.loan";
template <>
inline constexpr const char* kCapsuleName<pt2kit_publisher> = "pt2kit.publisher";
template <>
inline constexpr const char* kCapsuleName<pt2kit_reader> = "pt2kit.reader";
template <>
inline constexpr const char* kCapsuleName<DLManagedTensor> = "dltensor";
template <>
inline constexpr const char* kCapsuleName<DLManagedTensorVersioned> = "dltensor_versioned";

/// Puts a new object into a capsule that frees it. A consumer renames a DLPack capsule when it takes the tensor over.
template <auto kFree, typename Handle>
PyObject* capsule_of(Handle* handle) {
  const auto destroy = [](PyObject* capsule) {
    if (PyCapsule_IsValid(capsule, kCapsuleName<Handle>) != 0)
      kFree(static_cast<Handle*>(PyCapsule_GetPointer(capsule, kCapsuleName<Handle>)));
  };
  PyObject* capsule = PyErr_Occurred() != nullptr ? nullptr : PyCapsule_New(handle, kCapsuleName<Handle>, destroy);
  if (capsule == nullptr) kFree(handle);
  return capsule;
}

// Each `read` fills one argument, and returns false if it has set an exception. The result points into the object.

inline bool read(PyObject* object, const char*& text) { return (text = PyBytes_AsString(object)) != nullptr; }

inline bool read(PyObject* object, int64_t& number) {
  number = PyLong_AsLongLong(object);
  return PyErr_Occurred() == nullptr;
}

inline bool read(PyObject* object, PyObject*& same) { return (same = object) != nullptr; }

template <typename Handle>
  requires(kCapsuleName<Handle> != nullptr)
bool read(PyObject* object, Handle*& handle) {
  return (handle = static_cast<Handle*>(PyCapsule_GetPointer(object, kCapsuleName<Handle>))) != nullptr;
}

/// A pair of a name and a value, which is None for a switch.
inline bool read(PyObject* object, pt2kit_option& option) {
  PyObject* value = nullptr;
  return PyArg_ParseTuple(object, "yO", &option.name, &value) != 0 && (value == Py_None || read(value, option.value));
}

/// A tensor with its name, and for a slice its origin and the whole shape. `tensor` is null for a value that is no
/// tensor.
struct NamedCapsule {
  const char* name = nullptr;
  const DLTensor* tensor = nullptr;
  bool is_read_only = false;
  std::vector<int64_t> origin;
  std::optional<std::vector<int64_t>> whole_shape;
};

inline bool read(PyObject* object, NamedCapsule& named);

template <typename Item>
bool read(PyObject* list, std::vector<Item>& items) {
  const Py_ssize_t count = PyList_Size(list);
  for (Py_ssize_t i = 0; i < count; ++i) {
    if (!read(PyList_GetItem(list, i), items.emplace_back())) return false;
  }
  return count >= 0;
}

inline bool read(PyObject* object, NamedCapsule& named) {
  constexpr uint64_t kReadOnlyFlag = 1;
  PyObject* capsule = nullptr;
  PyObject* origin = nullptr;
  PyObject* whole_shape = nullptr;
  if (PyArg_ParseTuple(object, "yO|OO", &named.name, &capsule, &origin, &whole_shape) == 0) return false;
  if (whole_shape != nullptr && !read(whole_shape, named.whole_shape.emplace())) return false;
  if (origin != nullptr && !read(origin, named.origin)) return false;
  if (capsule == Py_None) return true;
  if (DLManagedTensorVersioned* versioned = nullptr;
      PyCapsule_IsValid(capsule, kCapsuleName<DLManagedTensorVersioned>) != 0 && read(capsule, versioned)) {
    named.tensor = &versioned->dl_tensor;
    named.is_read_only = (versioned->flags & kReadOnlyFlag) != 0;
    return true;
  }
  DLManagedTensor* unversioned = nullptr;
  if (!read(capsule, unversioned)) return false;
  named.tensor = &unversioned->dl_tensor;
  return true;
}

}  // namespace pt2kit_python
