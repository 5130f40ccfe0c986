#include "formats/support/fail.h"
#include "formats/support/interrupt.h"
#include "formats/support/text.h"
#include "lib/bindings/c_calls.h"
#include "lib/bindings/c_options.h"
#include "lib/bindings/dlpack.h"
#include "lib/bindings/handles.h"
#include "lib/commands/report_json.h"
#include "lib/commands/requests.h"

using namespace pt2kit::c_calls;

namespace {

thread_local std::string last_warnings;

const pt2kit::ResidentTensor& converted_at(const pt2kit_model* model, size_t index) {
  const std::vector<pt2kit::ResidentTensor>& views = not_null(model)->resident.converted_tensors();
  if (index >= views.size()) pt2kit::fail_not_found("there is no converted tensor {}", index);
  return views[index];
}

const pt2kit::ResidentTensor& tensor_of(const pt2kit_model* model, const char* name) {
  return not_null(model)->resident.tensor(not_null(name));
}

pt2kit::Slice slice_of(const pt2kit_slice& slice) {
  const pt2kit::TensorView view = pt2kit::view_of(not_null(slice.name), *not_null(slice.tensor));
  return {.name = view.name,
          .dtype = view.dtype,
          .shape = view.shape,
          .data = const_cast<void*>(view.data),
          .origin = slice.origin == nullptr ? std::vector<int64_t>()
                                            : std::vector(slice.origin, slice.origin + view.shape.size()),
          .strides = view.strides,
          .device = view.device};
}

std::pair<std::string, pt2kit::DeltaOptions> read_pull_options(std::span<const pt2kit_option> options) {
  std::pair<std::string, pt2kit::DeltaOptions> read;
  pt2kit::read_options(options, [&](pt2kit::OptionSet& set) {
    set.text("--at", "", read.first, "");
    set.delta(read.second);
  });
  return read;
}

}  // namespace

const char* pt2kit_last_error() { return last_error ? last_error->what() : ""; }
const char* pt2kit_last_error_kind() { return last_error ? name_of(last_error->kind()) : ""; }
const char* pt2kit_last_warnings() { return last_warnings.c_str(); }

void pt2kit_set_interrupt(int (*is_interrupted)()) {
  or_failure([&] { return pt2kit::thread_interrupt()->set(is_interrupted), true; });
}

char* pt2kit_run(const char* command, const pt2kit_option* options, size_t option_count, pt2kit_progress progress,
                 void* context) {
  return or_failure([&] {
    const std::unique_ptr<pt2kit::Request> request = pt2kit::make_request(not_null(command));
    WatchedExecution watched(progress, context);
    pt2kit::read_options({options, option_count}, [&](pt2kit::OptionSet& set) {
      request->declare(set);
      set.threads(watched.execution);
    });
    request->run(watched.execution);
    return report_text(command, *request);
  });
}

pt2kit_model* pt2kit_load(const char* archive, const pt2kit_option* options, size_t option_count) {
  return or_failure([&] {
    pt2kit::Execution execution;
    const pt2kit::LoadOptions load = pt2kit::read_load_options({options, option_count}, execution);
    const pt2kit::ResidentModel resident(not_null(archive), load, execution);
    last_warnings = pt2kit::join(resident.load_report().warnings, "\n");
    return new pt2kit_model{resident};
  });
}

pt2kit_model* pt2kit_attach(const char* source, const pt2kit_slice* slices, size_t slice_count,
                            const pt2kit_option* options, size_t option_count) {
  return or_failure([&] {
    std::vector<pt2kit::Slice> given;
    for (size_t i = 0; i < slice_count; ++i) given.push_back(slice_of(not_null(slices)[i]));
    pt2kit::Execution execution;
    const pt2kit::LoadOptions load = pt2kit::read_load_options({options, option_count}, execution);
    const auto resident = pt2kit::ResidentModel::attach(not_null(source), given, load, execution);
    last_warnings = pt2kit::join(resident.load_report().warnings, "\n");
    return new pt2kit_model{resident};
  });
}

char* pt2kit_model_verify(pt2kit_model* model) {
  return or_failure([&] {
    pt2kit::VerifyRequest request;
    request.report = not_null(model)->resident.verify();
    return report_text("verify", request);
  });
}

void pt2kit_model_free(pt2kit_model* model) { delete model; }

const char* pt2kit_model_version(const pt2kit_model* model) {
  return or_failure([&] {
    thread_local std::optional<std::string> version;
    version = not_null(model)->resident.version();
    return version ? version->c_str() : nullptr;
  });
}

int pt2kit_model_modified(const pt2kit_model* model) {
  return or_failure([&] { return not_null(model)->resident.modified() ? 1 : 0; }, -1);
}

size_t pt2kit_tensor_count(const pt2kit_model* model) {
  return or_failure([&] { return not_null(model)->resident.tensors().size(); });
}

const char* pt2kit_tensor_name(const pt2kit_model* model, size_t index) {
  return or_failure([&] {
    if (index >= not_null(model)->resident.tensors().size()) pt2kit::fail_not_found("there is no tensor {}", index);
    return model->resident.tensors()[index].name.c_str();
  });
}

size_t pt2kit_converted_count(const pt2kit_model* model) {
  return or_failure([&] { return not_null(model)->resident.converted_tensors().size(); });
}

const char* pt2kit_converted_name(const pt2kit_model* model, size_t index) {
  return or_failure([&] { return converted_at(model, index).name.c_str(); });
}

DLManagedTensorVersioned* pt2kit_converted_tensor(const pt2kit_model* model, size_t index) {
  return or_failure([&] { return pt2kit::export_versioned(converted_at(model, index)); });
}

DLManagedTensorVersioned* pt2kit_tensor(const pt2kit_model* model, const char* name) {
  return or_failure([&] { return pt2kit::export_versioned(tensor_of(model, name)); });
}

DLManagedTensor* pt2kit_tensor_unversioned(const pt2kit_model* model, const char* name) {
  return or_failure([&] { return pt2kit::export_unversioned(tensor_of(model, name)); });
}

int pt2kit_tensor_device(const pt2kit_model* model, const char* name, int32_t* type, int32_t* index) {
  const auto work = [&] {
    std::tie(*not_null(type), *not_null(index)) = pt2kit::dlpack_device(tensor_of(model, name));
    return 0;
  };
  return or_failure(work, -1);
}

int pt2kit_tensor_shard(const pt2kit_model* model, const char* name, int64_t* first_row, int64_t* total_rows) {
  const auto work = [&] {
    const pt2kit::ResidentTensor& tensor = tensor_of(model, name);
    *not_null(first_row) = tensor.first_row;
    *not_null(total_rows) = tensor.total_rows;
    return tensor.sharded ? 1 : 0;
  };
  return or_failure(work, -1);
}

pt2kit_lease* pt2kit_lease_take(const pt2kit_model* model) {
  return or_failure([&] { return new pt2kit_lease{not_null(model)->resident, model->resident.lease()}; });
}

pt2kit_lease* pt2kit_lease_try(const pt2kit_model* model) {
  return or_failure([&] {
    pt2kit::Lease held = not_null(model)->resident.try_lease();
    if (!held) pt2kit::fail_conflict("a commit has its turn");
    return new pt2kit_lease{model->resident, std::move(held)};
  });
}

int pt2kit_lease_cover(pt2kit_lease* lease, void* stream, int32_t gpu) {
  const auto work = [&] {
    lease->held = not_null(lease)->resident.cover(lease->held, stream, gpu);
    return 0;
  };
  return or_failure(work, -1);
}

void pt2kit_lease_free(pt2kit_lease* lease) { delete lease; }

pt2kit_delta* pt2kit_prepare(const pt2kit_model* model, const char* const* paths, size_t path_count,
                             const pt2kit_option* options, size_t option_count) {
  return or_failure([&] {
    pt2kit::DeltaPaths deltas;
    for (const char* path : std::span(paths, path_count)) deltas.emplace_back(not_null(path));
    pt2kit::PreparedDelta prepared =
        not_null(model)->resident.prepare(deltas, pt2kit::read_delta_options({options, option_count}));
    last_warnings = pt2kit::join(prepared.report().warnings, "\n");
    return new pt2kit_delta{std::move(prepared)};
  });
}

int pt2kit_commit(pt2kit_model* model, pt2kit_delta* delta) {
  const auto work = [&] {
    not_null(model)->resident.commit(not_null(delta)->prepared);
    return 0;
  };
  return or_failure(work, -1);
}

const char* pt2kit_delta_version(const pt2kit_delta* delta) {
  return or_failure([&] {
    thread_local std::optional<std::string> version;
    version = not_null(delta)->prepared.version();
    return version ? version->c_str() : nullptr;
  });
}

void pt2kit_delta_free(pt2kit_delta* delta) { delete delta; }

pt2kit_delta* pt2kit_prepare_pull(const pt2kit_model* model, const char* channel, const pt2kit_option* options,
                                  size_t option_count) {
  return or_failure([&] {
    const auto [at, delta] = read_pull_options({options, option_count});
    pt2kit::PreparedDelta prepared = not_null(model)->resident.prepare_pull(not_null(channel), at, delta);
    last_warnings = pt2kit::join(prepared.report().warnings, "\n");
    return new pt2kit_delta{std::move(prepared)};
  });
}

int pt2kit_pull(pt2kit_model* model, const char* channel, const pt2kit_option* options, size_t option_count) {
  const auto work = [&] {
    const auto [at, delta] = read_pull_options({options, option_count});
    const std::optional<pt2kit::ChangeReport> report = not_null(model)->resident.pull(not_null(channel), at, delta);
    last_warnings = report ? pt2kit::join(report->warnings, "\n") : "";
    return report ? 1 : 0;
  };
  return or_failure(work, -1);
}

uint64_t pt2kit_delta_entry(const pt2kit_delta* delta) {
  return or_failure([&] { return not_null(delta)->prepared.entry(); });
}

int pt2kit_delta_is_idle(const pt2kit_delta* delta) {
  return or_failure([&] { return not_null(delta)->prepared.is_idle() ? 1 : 0; }, -1);
}

int pt2kit_release_staging(pt2kit_model* model) {
  const auto work = [&] {
    not_null(model)->resident.release_staging();
    return 0;
  };
  return or_failure(work, -1);
}
