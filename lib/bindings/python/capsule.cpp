// The calls that ctypes cannot make safely. A signal can raise an exception between any two steps of Python code, so
// each new object is put in a capsule that frees it before Python sees it. And a long call must let Python's signal
// handlers run. Only functions of Python's stable ABI are used, so one build serves every Python.
#include <initializer_list>

#include <cstdlib>
#include "lib/bindings/dlpack.h"
#include "pt2kit/error.h"
#include "pt2kit/pt2kit.h"

// NOLINTBEGIN(readability-identifier-naming)
extern "C" {
void* Py_BuildValue(const char* format, ...);
void Py_DecRef(void* object);
void* PyCapsule_New(void* pointer, const char* name, void (*destructor)(void*));
void* PyCapsule_GetPointer(void* capsule, const char* name);
int PyCapsule_IsValid(void* capsule, const char* name);
int PyErr_CheckSignals();
void PyErr_Fetch(void** type, void** value, void** traceback);
void* PyErr_Occurred();
void PyErr_Restore(void* type, void* value, void* traceback);
void* PyObject_CallFunction(void* callable, const char* format, ...);
void* PyEval_SaveThread();
void PyEval_RestoreThread(void* state);
int PyGILState_Ensure();
void PyGILState_Release(int state);
}
// NOLINTEND(readability-identifier-naming)

namespace {

int main_thread_depth = 0;  // Of the calls below. The GIL guards it.

/// A handler's exception stays with the thread, and is raised when the call returns.
int run_signal_handlers() {
  const int state = PyGILState_Ensure();
  const bool has_raised = PyErr_Occurred() != nullptr || PyErr_CheckSignals() != 0;
  PyGILState_Release(state);
  return has_raised ? 1 : 0;
}

/// Python runs handlers on its main thread alone. A handler may call us again.
template <typename Call>
auto without_gil(bool is_main_thread, const Call& call) {
  if (is_main_thread && main_thread_depth++ == 0) pt2kit_set_interrupt(run_signal_handlers);
  void* state = PyEval_SaveThread();
  const auto result = call();
  PyEval_RestoreThread(state);
  if (is_main_thread && --main_thread_depth == 0) pt2kit_set_interrupt(nullptr);
  return result;
}

/// A capsule, None if the call failed, or null if Python has an exception to raise.
template <auto kFree, typename Object>
void* own(Object* object, const char* name = nullptr) {
  const auto destroy = [](void* capsule) {
    // A consumer renames a DLPack capsule when it takes the tensor.
    for (const char* kept : {static_cast<const char*>(nullptr), "dltensor", "dltensor_versioned"}) {
      if (PyCapsule_IsValid(capsule, kept) != 0) kFree(static_cast<Object*>(PyCapsule_GetPointer(capsule, kept)));
    }
  };
  if (object == nullptr) return PyErr_Occurred() != nullptr ? nullptr : Py_BuildValue("");
  void* capsule = PyErr_Occurred() != nullptr ? nullptr : PyCapsule_New(object, name, destroy);
  if (capsule == nullptr) kFree(object);
  return capsule;
}

/// Giving back the memory of a model or a delta takes a while.
template <auto kFree, typename Object>
void free_without_gil(Object* object) {
  void* state = PyEval_SaveThread();
  kFree(object);
  PyEval_RestoreThread(state);
}

/// A Python function that workers call, and the exception that it raised on one of them.
struct Progress {
  void* function;
  void* type = nullptr;
  void* value = nullptr;
  void* traceback = nullptr;

  static int report(void* context, uint64_t done, uint64_t total) {
    auto& self = *static_cast<Progress*>(context);
    const int state = PyGILState_Ensure();
    // A signal handler may have raised already.
    if (PyErr_Occurred() == nullptr) {
      Py_DecRef(PyObject_CallFunction(self.function, "KK", done, total));
      PyErr_Fetch(&self.type, &self.value, &self.traceback);
    }
    PyGILState_Release(state);
    return self.type != nullptr ? 1 : 0;
  }
};

template <typename Managed>
void free_tensor(Managed* tensor) {
  tensor->deleter(tensor);
}

/// The report as bytes, or as `own` returns.
template <typename Run>
void* report_of(bool is_main_thread, bool has_progress, void* function, const Run& run) {
  Progress progress{function};
  char* text = without_gil(is_main_thread, [&] { return run(has_progress ? Progress::report : nullptr, &progress); });
  if (progress.type != nullptr) PyErr_Restore(progress.type, progress.value, progress.traceback);
  void* report = PyErr_Occurred() != nullptr ? nullptr : Py_BuildValue("y", text);
  std::free(text);
  return report;
}

}  // namespace

extern "C" {

PT2KIT_API void* pt2kit_python_run(bool is_main_thread, const char* command, const pt2kit_option* options, size_t count,
                                   bool has_progress, void* function) {
  return report_of(is_main_thread, has_progress, function, [&](pt2kit_progress progress, void* context) {
    return pt2kit_run(command, options, count, progress, context);
  });
}

PT2KIT_API void* pt2kit_python_publisher_open(const char* channel, const pt2kit_option* options, size_t count) {
  return own<free_without_gil<pt2kit_publisher_free, pt2kit_publisher>>(pt2kit_publisher_open(channel, options, count));
}

PT2KIT_API void* pt2kit_python_publish(bool is_main_thread, pt2kit_publisher* publisher, const pt2kit_option* options,
                                       size_t count, bool has_progress, void* function) {
  return report_of(is_main_thread, has_progress, function, [&](pt2kit_progress progress, void* context) {
    return pt2kit_publish(publisher, options, count, progress, context);
  });
}

PT2KIT_API void* pt2kit_python_lend(const char* const* names, const DLTensor* const* tensors, size_t count) {
  return own<pt2kit_loan_free>(without_gil(false, [&] { return pt2kit_lend(names, tensors, count); }));
}

PT2KIT_API void* pt2kit_python_load(bool is_main_thread, const char* archive, const pt2kit_option* options,
                                    size_t count) {
  return own<free_without_gil<pt2kit_model_free, pt2kit_model>>(
      without_gil(is_main_thread, [&] { return pt2kit_load(archive, options, count); }));
}

PT2KIT_API void* pt2kit_python_prepare(bool is_main_thread, const pt2kit_model* model, const char* const* paths,
                                       size_t path_count, const pt2kit_option* options, size_t count) {
  return own<free_without_gil<pt2kit_delta_free, pt2kit_delta>>(
      without_gil(is_main_thread, [&] { return pt2kit_prepare(model, paths, path_count, options, count); }));
}

PT2KIT_API void* pt2kit_python_prepare_pull(bool is_main_thread, const pt2kit_model* model, const char* channel,
                                            const pt2kit_option* options, size_t count) {
  return own<free_without_gil<pt2kit_delta_free, pt2kit_delta>>(
      without_gil(is_main_thread, [&] { return pt2kit_prepare_pull(model, channel, options, count); }));
}

PT2KIT_API int pt2kit_python_pull(bool is_main_thread, pt2kit_model* model, const char* channel,
                                  const pt2kit_option* options, size_t count) {
  return without_gil(is_main_thread, [&] { return pt2kit_pull(model, channel, options, count); });
}

PT2KIT_API int pt2kit_python_commit(bool is_main_thread, pt2kit_model* model, pt2kit_delta* delta) {
  return without_gil(is_main_thread, [&] { return pt2kit_commit(model, delta); });
}

PT2KIT_API void* pt2kit_python_lease_take(bool is_main_thread, const pt2kit_model* model) {
  return own<pt2kit_lease_free>(without_gil(is_main_thread, [&] { return pt2kit_lease_take(model); }));
}

PT2KIT_API void* pt2kit_python_lease_try(const pt2kit_model* model) {
  return own<pt2kit_lease_free>(pt2kit_lease_try(model));
}

PT2KIT_API void* pt2kit_python_tensor(const pt2kit_model* model, const char* name, bool is_versioned) {
  return is_versioned ? own<free_tensor<DLManagedTensorVersioned>>(pt2kit_tensor(model, name), "dltensor_versioned")
                      : own<free_tensor<DLManagedTensor>>(pt2kit_tensor_unversioned(model, name), "dltensor");
}
}
