// Frees a DLPack capsule that nobody consumed. It cannot be a ctypes callback, because a capsule may be destroyed while
// an exception is on its way. It uses two functions of Python's stable ABI, so one build serves every Python.

#include "lib/bindings/dlpack_export.h"

// NOLINTBEGIN(readability-identifier-naming)
extern "C" int PyCapsule_IsValid(void* capsule, const char* name);
extern "C" void* PyCapsule_GetPointer(void* capsule, const char* name);
// NOLINTEND(readability-identifier-naming)

namespace {

template <typename Managed>
void free_if_named(void* capsule, const char* name) {
  if (PyCapsule_IsValid(capsule, name) == 0) return;  // A consumer renames the capsule when it takes the tensor.
  auto* tensor = static_cast<Managed*>(PyCapsule_GetPointer(capsule, name));
  tensor->deleter(tensor);
}

}  // namespace

extern "C" PT2KIT_API void pt2kit_free_capsule(void* capsule) {
  free_if_named<DLManagedTensor>(capsule, "dltensor");
  free_if_named<DLManagedTensorVersioned>(capsule, "dltensor_versioned");
}
