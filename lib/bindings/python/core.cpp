// The extension module `pt2kit._core`: one function for each call of the C interface. A signal can raise an exception
// between any two steps of Python code, so each new object is in a capsule that frees it before Python sees it.
#include "lib/bindings/python/conversions.h"

#include <array>
#include <cstdlib>
#include <string>
#include <tuple>

namespace pt2kit_python {
namespace {

using Options = std::vector<pt2kit_option>;

// The package gives these two functions to `set_up`. The GIL guards them.
PyObject* raise_error = nullptr;
PyObject* is_main_thread = nullptr;
// The depth belongs to a thread, because a fork makes the forking thread the main one.
thread_local int main_thread_depth = 0;

PyObject* none() { return Py_BuildValue(""); }

/// Raises the C interface's last error, unless a signal handler or a callback has raised already.
PyObject* failure(const char* message = pt2kit_last_error(), const char* kind = pt2kit_last_error_kind()) {
  return PyErr_Occurred() != nullptr ? nullptr : PyObject_CallFunction(raise_error, "yy", message, kind);
}

template <auto kFree, typename Handle>
PyObject* handle_result(Handle* handle) {
  return handle == nullptr ? failure() : capsule_of<kFree>(handle);
}

PyObject* flag_result(int status) {
  return status < 0 || PyErr_Occurred() != nullptr ? failure() : PyBool_FromLong(status);
}

PyObject* report_result(char* text) {
  const std::unique_ptr<char, decltype(&std::free)> owned(text, std::free);
  return text == nullptr || PyErr_Occurred() != nullptr ? failure() : PyBytes_FromString(text);
}

template <typename Call>
auto without_gil(const Call& call) {
  PyThreadState* state = PyEval_SaveThread();
  const auto result = call();
  PyEval_RestoreThread(state);
  return result;
}

/// Giving back the memory of a model or a delta takes a while.
template <auto kFree>
constexpr auto kFreeWithoutGil = [](auto* handle) { without_gil([&] { return kFree(handle), true; }); };

/// A handler's exception stays with the thread, and is raised when the call returns.
int run_signal_handlers() {
  const PyGILState_STATE state = PyGILState_Ensure();
  const bool has_raised = PyErr_Occurred() != nullptr || PyErr_CheckSignals() != 0;
  PyGILState_Release(state);
  return has_raised ? 1 : 0;
}

/// Makes a long call. Python runs signal handlers on its main thread alone, and a handler may call this module again.
template <typename Call, typename Result = decltype(std::declval<Call>()())>
Result interruptible(const Call& call) {
  const Reference is_main(PyObject_CallNoArgs(is_main_thread));
  if (!is_main) return {};
  if (is_main.get() == Py_True && main_thread_depth++ == 0) pt2kit_set_interrupt(run_signal_handlers);
  const Result result = without_gil(call);
  if (is_main.get() == Py_True && --main_thread_depth == 0) pt2kit_set_interrupt(nullptr);
  return result;
}

/// A Python function that workers call, and the exception that it raised on one of them.
struct Progress {
  PyObject* function;
  PyObject* type = nullptr;
  PyObject* value = nullptr;
  PyObject* traceback = nullptr;

  static int report(void* context, uint64_t done, uint64_t total) {
    auto& self = *static_cast<Progress*>(context);
    const PyGILState_STATE state = PyGILState_Ensure();
    // A signal handler may have raised already.
    if (PyErr_Occurred() == nullptr) {
      Py_DecRef(PyObject_CallFunction(self.function, "KK", done, total));
      PyErr_Fetch(&self.type, &self.value, &self.traceback);
    }
    PyGILState_Release(state);
    return self.type != nullptr ? 1 : 0;
  }
};

/// Runs a call that reports its progress. `function` is None, or is told of the progress.
template <auto kRun, typename Subject>
auto call_with_progress(Subject subject, const Options& options, PyObject* function) {
  Progress progress{function};
  const auto result = interruptible([&] {
    return kRun(subject, options.data(), options.size(), function == Py_None ? nullptr : Progress::report, &progress);
  });
  if (progress.type != nullptr) PyErr_Restore(progress.type, progress.value, progress.traceback);
  return result;
}

template <auto kRun, typename Subject>
PyObject* run_with_progress(Subject subject, const Options& options, PyObject* function) {
  return report_result(call_with_progress<kRun>(subject, options, function));
}

PyObject* set_up(PyObject* raising, PyObject* main_thread_test) {
  raise_error = Py_NewRef(raising);
  is_main_thread = Py_NewRef(main_thread_test);
  return none();
}

PyObject* version() { return PyUnicode_FromString(PT2KIT_VERSION); }
PyObject* last_warnings() { return PyBytes_FromString(pt2kit_last_warnings()); }

PyObject* publisher_open(const char* channel, const Options& options) {
  return handle_result<kFreeWithoutGil<pt2kit_publisher_free>>(
      pt2kit_publisher_open(channel, options.data(), options.size()));
}

PyObject* prepare_part(pt2kit_publisher* publisher, const Options& options, PyObject* function) {
  const Reference part(handle_result<kFreeWithoutGil<pt2kit_part_free>>(
      call_with_progress<pt2kit_prepare_part>(publisher, options, function)));
  return PyErr_Occurred() != nullptr ? nullptr : Py_NewRef(part.get());
}

PyObject* part_report(pt2kit_part* part) { return report_result(pt2kit_part_report(part)); }

PyObject* write_part(pt2kit_publisher* publisher, pt2kit_part* part) {
  return report_result(interruptible([&] { return pt2kit_write_part(publisher, part); }));
}

PyObject* commit_parts(pt2kit_publisher* publisher, const std::vector<const char*>& parts, const Options& options) {
  return report_result(interruptible(
      [&] { return pt2kit_commit_parts(publisher, parts.data(), parts.size(), options.data(), options.size()); }));
}

PyObject* lend(const std::vector<NamedCapsule>& given) {
  static constexpr int64_t kShapeOfScalar = 0;
  std::vector<pt2kit_lent_slice> slices;
  for (const NamedCapsule& item : given) {
    pt2kit_lent_slice& slice =
        slices.emplace_back(pt2kit_lent_slice{item.name, item.tensor, item.origin.data(), nullptr, 0});
    if (!item.whole_shape) continue;
    slice.whole_shape = item.whole_shape->empty() ? &kShapeOfScalar : item.whole_shape->data();
    slice.whole_rank = item.whole_shape->size();
  }
  return handle_result<pt2kit_loan_free>(without_gil([&] { return pt2kit_lend_slices(slices.data(), slices.size()); }));
}

PyObject* loan_path(pt2kit_loan* loan) { return PyBytes_FromString(pt2kit_loan_path(loan)); }

PyObject* reader_open(const char* source, int64_t entry) {
  return handle_result<kFreeWithoutGil<pt2kit_reader_free>>(
      without_gil([&] { return pt2kit_reader_open(source, static_cast<uint64_t>(entry)); }));
}

PyObject* reader_describe(pt2kit_reader* reader) { return report_result(pt2kit_reader_describe(reader)); }

PyObject* reader_read(pt2kit_reader* reader, int64_t index, int64_t first, int64_t count, PyObject* address,
                      int64_t bytes) {
  void* out = PyLong_AsVoidPtr(address);
  if (PyErr_Occurred() != nullptr) return nullptr;
  return flag_result(without_gil([&] {
    return pt2kit_reader_read(reader, static_cast<size_t>(index), first, count, out, static_cast<size_t>(bytes));
  }));
}

PyObject* load(const char* source, const Options& options) {
  return handle_result<kFreeWithoutGil<pt2kit_model_free>>(
      interruptible([&] { return pt2kit_load(source, options.data(), options.size()); }));
}

PyObject* attach(const char* source, const std::vector<NamedCapsule>& given, const Options& options) {
  std::vector<pt2kit_slice> slices;
  for (const NamedCapsule& item : given) {
    if (item.is_read_only)
      return failure((std::string(item.name) + ": the memory for it is read-only").c_str(), "refused");
    slices.push_back({item.name, item.tensor, item.origin.empty() ? nullptr : item.origin.data()});
  }
  return handle_result<kFreeWithoutGil<pt2kit_model_free>>(interruptible(
      [&] { return pt2kit_attach(source, slices.data(), slices.size(), options.data(), options.size()); }));
}

PyObject* verify(pt2kit_model* model) {
  return report_result(interruptible([&] { return pt2kit_model_verify(model); }));
}

PyObject* model_version(pt2kit_model* model) { return Py_BuildValue("z", pt2kit_model_version(model)); }
PyObject* model_modified(pt2kit_model* model) { return flag_result(pt2kit_model_modified(model)); }
PyObject* delta_version(pt2kit_delta* delta) { return Py_BuildValue("z", pt2kit_delta_version(delta)); }
PyObject* release_staging(pt2kit_model* model) { return flag_result(pt2kit_release_staging(model)); }
PyObject* tensor_count(pt2kit_model* model) { return PyLong_FromSize_t(pt2kit_tensor_count(model)); }

PyObject* tensor_name(pt2kit_model* model, int64_t index) {
  const char* name = pt2kit_tensor_name(model, static_cast<size_t>(index));
  return name == nullptr ? failure() : PyBytes_FromString(name);
}

PyObject* tensor_device(pt2kit_model* model, const char* name) {
  int32_t type = 0;
  int32_t index = 0;
  return pt2kit_tensor_device(model, name, &type, &index) < 0 ? failure() : Py_BuildValue("ii", type, index);
}

PyObject* tensor_shard(pt2kit_model* model, const char* name) {
  int64_t first_row = 0;
  int64_t total_rows = 0;
  const int is_sharded = pt2kit_tensor_shard(model, name, &first_row, &total_rows);
  if (is_sharded < 0) return failure();
  return is_sharded == 0 ? none() : Py_BuildValue("LL", first_row, total_rows);
}

constexpr auto kFreeTensor = [](auto* managed) { managed->deleter(managed); };

PyObject* tensor(pt2kit_model* model, const char* name, int64_t is_versioned) {
  if (is_versioned != 0) return handle_result<kFreeTensor>(pt2kit_tensor(model, name));
  return handle_result<kFreeTensor>(pt2kit_tensor_unversioned(model, name));
}

PyObject* converted_count(pt2kit_model* model) { return PyLong_FromSize_t(pt2kit_converted_count(model)); }

PyObject* converted_name(pt2kit_model* model, int64_t index) {
  const char* name = pt2kit_converted_name(model, static_cast<size_t>(index));
  return name == nullptr ? failure() : PyBytes_FromString(name);
}

PyObject* converted_tensor(pt2kit_model* model, int64_t index) {
  return handle_result<kFreeTensor>(pt2kit_converted_tensor(model, static_cast<size_t>(index)));
}

PyObject* prepare(pt2kit_model* model, const std::vector<const char*>& paths, const Options& options) {
  return handle_result<kFreeWithoutGil<pt2kit_delta_free>>(
      interruptible([&] { return pt2kit_prepare(model, paths.data(), paths.size(), options.data(), options.size()); }));
}

PyObject* prepare_pull(pt2kit_model* model, const char* channel, const Options& options) {
  return handle_result<kFreeWithoutGil<pt2kit_delta_free>>(
      interruptible([&] { return pt2kit_prepare_pull(model, channel, options.data(), options.size()); }));
}

PyObject* pull(pt2kit_model* model, const char* channel, const Options& options) {
  return flag_result(interruptible([&] { return pt2kit_pull(model, channel, options.data(), options.size()); }));
}

/// Calls a Python function that takes at most a text, and gives its answer as a truth value. An exception counts as
/// true.
int ask(PyObject* function, const char* text) {
  const PyGILState_STATE state = PyGILState_Ensure();
  PyObject* answer = text == nullptr ? PyObject_CallNoArgs(function) : PyObject_CallFunction(function, "y", text);
  if (answer == nullptr) PyErr_WriteUnraisable(function);
  const int truth = answer == nullptr || answer == Py_True ? 1 : 0;
  Py_DecRef(answer);
  PyGILState_Release(state);
  return truth;
}

thread_local PyObject* should_stop = nullptr;

/// The Python functions that a follower calls.
struct Following {
  PyObject* on_event;
  PyObject* update = nullptr;
  std::string answer = {};

  static int send(void* context, const char* json) { return ask(static_cast<Following*>(context)->on_event, json); }

  static const char* bring_to(void* context, const char* goal) {
    auto& self = *static_cast<Following*>(context);
    const PyGILState_STATE state = PyGILState_Ensure();
    PyObject* answer = PyObject_CallFunction(self.update, "y", goal);
    const char* text = answer == nullptr ? nullptr : PyBytes_AsString(answer);
    if (text == nullptr) PyErr_WriteUnraisable(self.update);
    self.answer = text == nullptr ? "" : text;
    Py_DecRef(answer);
    PyGILState_Release(state);
    return self.answer.empty() ? nullptr : self.answer.c_str();
  }
};

/// Runs a follower on a thread of its own, until `stop_test` returns True.
template <typename Call>
PyObject* until_stopped(PyObject* stop_test, const Call& call) {
  should_stop = stop_test;
  pt2kit_set_interrupt([] { return ask(should_stop, nullptr); });
  const int status = without_gil(call);
  pt2kit_set_interrupt(nullptr);
  return flag_result(status);
}

PyObject* follow(pt2kit_model* model, const char* channel, const Options& options, PyObject* on_event,
                 PyObject* stop_test) {
  Following following{on_event};
  return until_stopped(stop_test, [&] {
    return pt2kit_follow(model, channel, options.data(), options.size(), Following::send, &following);
  });
}

PyObject* follow_with(PyObject* update, const char* channel, const Options& options, PyObject* on_event,
                      PyObject* stop_test) {
  Following following{on_event, update};
  return until_stopped(stop_test, [&] {
    return pt2kit_follow_with(Following::bring_to, channel, options.data(), options.size(), Following::send,
                              &following);
  });
}

PyObject* delta_is_idle(pt2kit_delta* delta) { return flag_result(pt2kit_delta_is_idle(delta)); }
PyObject* delta_entry(pt2kit_delta* delta) { return PyLong_FromUnsignedLongLong(pt2kit_delta_entry(delta)); }

PyObject* commit(pt2kit_model* model, pt2kit_delta* delta) {
  return flag_result(interruptible([&] { return pt2kit_commit(model, delta); }));
}

PyObject* lease_take(pt2kit_model* model) {
  return handle_result<pt2kit_lease_free>(interruptible([&] { return pt2kit_lease_take(model); }));
}

PyObject* lease_try(pt2kit_model* model) { return handle_result<pt2kit_lease_free>(pt2kit_lease_try(model)); }

PyObject* lease_cover(pt2kit_lease* lease, PyObject* stream, int64_t gpu) {
  void* handle = PyLong_AsVoidPtr(stream);
  return PyErr_Occurred() != nullptr ? nullptr
                                     : flag_result(pt2kit_lease_cover(lease, handle, static_cast<int32_t>(gpu)));
}

/// Reads each of a function's parameters from a tuple of arguments, and calls it.
template <typename... Parameters>
PyObject* call_with(PyObject* (*function)(Parameters...), PyObject* arguments) try {
  std::tuple<std::decay_t<Parameters>...> values;
  [[maybe_unused]] Py_ssize_t next = 0;
  const auto read_all = [&](auto&... value) { return (read(PyTuple_GetItem(arguments, next++), value) && ...); };
  if (PyTuple_Size(arguments) != sizeof...(Parameters))
    return PyErr_Format(PyExc_TypeError, "wrong number of arguments");
  return std::apply(read_all, values) ? std::apply(function, values) : nullptr;
} catch (const std::bad_alloc&) {
  return PyErr_NoMemory();
}

template <auto kFunction>
constexpr PyMethodDef method(const char* name) noexcept {
  return {name, [](PyObject* /*module*/, PyObject* arguments) { return call_with(kFunction, arguments); }, METH_VARARGS,
          nullptr};
}

std::array methods = {
    method<set_up>("set_up"),
    method<version>("version"),
    method<last_warnings>("last_warnings"),
    method<run_with_progress<pt2kit_run, const char*>>("run"),
    method<publisher_open>("publisher_open"),
    method<run_with_progress<pt2kit_publish, pt2kit_publisher*>>("publish"),
    method<prepare_part>("prepare_part"),
    method<part_report>("part_report"),
    method<write_part>("write_part"),
    method<commit_parts>("commit_parts"),
    method<lend>("lend"),
    method<loan_path>("loan_path"),
    method<reader_open>("reader_open"),
    method<reader_describe>("reader_describe"),
    method<reader_read>("reader_read"),
    method<load>("load"),
    method<attach>("attach"),
    method<verify>("verify"),
    method<model_version>("model_version"),
    method<model_modified>("model_modified"),
    method<delta_version>("delta_version"),
    method<release_staging>("release_staging"),
    method<tensor_count>("tensor_count"),
    method<tensor_name>("tensor_name"),
    method<tensor_device>("tensor_device"),
    method<tensor_shard>("tensor_shard"),
    method<tensor>("tensor"),
    method<converted_count>("converted_count"),
    method<converted_name>("converted_name"),
    method<converted_tensor>("converted_tensor"),
    method<prepare>("prepare"),
    method<prepare_pull>("prepare_pull"),
    method<pull>("pull"),
    method<follow>("follow"),
    method<follow_with>("follow_with"),
    method<delta_entry>("delta_entry"),
    method<delta_is_idle>("delta_is_idle"),
    method<commit>("commit"),
    method<lease_take>("lease_take"),
    method<lease_try>("lease_try"),
    method<lease_cover>("lease_cover"),
    PyMethodDef{},
};

PyModuleDef definition{.m_base = PyModuleDef_HEAD_INIT, .m_name = "_core", .m_methods = methods.data()};

}  // namespace
}  // namespace pt2kit_python

// NOLINTNEXTLINE(bugprone-reserved-identifier, readability-identifier-naming): Python looks for this name.
PyMODINIT_FUNC PyInit__core() { return PyModuleDef_Init(&pt2kit_python::definition); }
