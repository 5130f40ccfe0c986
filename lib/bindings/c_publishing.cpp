// The functions of the C interface that lend tensors and publish them.

#include "formats/io/json.h"
#include "lib/bindings/c_calls.h"
#include "lib/bindings/c_options.h"
#include "lib/bindings/dlpack.h"
#include "lib/bindings/handles.h"
#include "lib/commands/requests.h"

using namespace pt2kit::c_calls;

namespace {

/// The options of one version.
struct VersionCall {
  VersionCall(std::span<const pt2kit_option> options, pt2kit_progress progress, void* context)
      : watched(progress, context) {
    pt2kit::read_options(options, [&](pt2kit::OptionSet& set) {
      request.declare_version(set);
      set.flag("--adds-snapshot", request.version.adds_snapshot, {});
      set.flag("--afresh", request.version.afresh, {});
      set.text("--source-files", {}, request.version.source_files, {});
      set.option("--peaks", {}, {}, pt2kit::OptionSet::Times::optional, [&](std::string_view list) {
        pt2kit::reading_json("the peaks", [&] { pt2kit::parse_json(list, "the peaks").get_to(request.version.peaks); });
      });
      set.flag("--next", is_next, {});
      set.threads(watched.execution);
    });
  }

  pt2kit::PublishRequest request;
  WatchedExecution watched;
  bool is_next = false;
};

pt2kit::TensorView lent_view(const pt2kit_lent_slice& slice) {
  if (slice.tensor == nullptr) return {not_null(slice.name), "object", {}};
  pt2kit::TensorView view = pt2kit::view_of(not_null(slice.name), *slice.tensor);
  if (slice.whole_shape == nullptr) return view;
  view.whole_shape.emplace(slice.whole_shape, slice.whole_shape + slice.whole_rank);
  if (slice.origin != nullptr) view.origin.assign(slice.origin, slice.origin + view.shape.size());
  return view;
}

}  // namespace

pt2kit_loan* pt2kit_lend(const char* const* names, const DLTensor* const* tensors, size_t count) {
  return or_failure([&] {
    std::vector<pt2kit::TensorView> views;
    for (size_t i = 0; i < count; ++i)
      views.push_back(lent_view({not_null(names)[i], not_null(tensors)[i], nullptr, nullptr, 0}));
    return new pt2kit_loan{pt2kit::LentTensors(views)};
  });
}

pt2kit_loan* pt2kit_lend_slices(const pt2kit_lent_slice* slices, size_t count) {
  return or_failure([&] {
    std::vector<pt2kit::TensorView> views;
    for (size_t i = 0; i < count; ++i) views.push_back(lent_view(not_null(slices)[i]));
    return new pt2kit_loan{pt2kit::LentTensors(views)};
  });
}

const char* pt2kit_loan_path(const pt2kit_loan* loan) {
  return or_failure([&] { return not_null(loan)->tensors.path().c_str(); });
}

void pt2kit_loan_free(pt2kit_loan* loan) { delete loan; }

pt2kit_publisher* pt2kit_publisher_open(const char* channel, const pt2kit_option* options, size_t option_count) {
  return or_failure([&] {
    pt2kit::PublishRequest request;
    pt2kit::read_options({options, option_count}, [&](pt2kit::OptionSet& set) { request.declare_publisher(set); });
    return new pt2kit_publisher{pt2kit::Publisher(not_null(channel), request.options)};
  });
}

char* pt2kit_publish(pt2kit_publisher* publisher, const pt2kit_option* options, size_t option_count,
                     pt2kit_progress progress, void* context) {
  return or_failure([&] {
    VersionCall call({options, option_count}, progress, context);
    call.request.run_with(not_null(publisher)->publisher, call.watched.execution);
    return report_text("publish", call.request);
  });
}

void pt2kit_publisher_free(pt2kit_publisher* publisher) { delete publisher; }

pt2kit_part* pt2kit_prepare_part(pt2kit_publisher* publisher, const pt2kit_option* options, size_t option_count,
                                 pt2kit_progress progress, void* context) {
  return or_failure([&] {
    const VersionCall call({options, option_count}, progress, context);
    const pt2kit::PublishRequest& request = call.request;
    pt2kit::Publisher& own = not_null(publisher)->publisher;
    if (!call.is_next)
      return new pt2kit_part{own.prepare_part(request.source, request.version, call.watched.execution)};
    std::optional<pt2kit::PreparedPart> part =
        own.prepare_next_part(request.source, request.version, call.watched.execution);
    if (!part) pt2kit::fail_conflict("this part cannot be prepared without reading the channel");
    return new pt2kit_part{std::move(*part)};
  });
}

char* pt2kit_part_report(const pt2kit_part* part) {
  return or_failure([&] {
    pt2kit::Json report = pt2kit::json_changes(not_null(part)->prepared.report(), {});
    report.erase("output");
    report["peaks"] = part->prepared.peaks();
    return c_text(pt2kit::document_text("publish", std::move(report)));
  });
}

char* pt2kit_write_part(pt2kit_publisher* publisher, const pt2kit_part* part) {
  return or_failure([&] { return c_text(not_null(publisher)->publisher.write_part(not_null(part)->prepared)); });
}

void pt2kit_part_free(pt2kit_part* part) { delete part; }

char* pt2kit_commit_parts(pt2kit_publisher* publisher, const char* const* descriptions, size_t count,
                          const pt2kit_option* options, size_t option_count) {
  return or_failure([&] {
    VersionCall call({options, option_count}, nullptr, nullptr);
    std::vector<std::string> texts;
    for (size_t i = 0; i < count; ++i) texts.emplace_back(not_null(not_null(descriptions)[i]));
    pt2kit::PublishRequest& request = call.request;
    request.report = not_null(publisher)->publisher.commit_parts(texts, request.version, call.watched.execution);
    pt2kit::Json report = request.json();
    report["snapshot_due"] = request.report.is_snapshot_due;
    return c_text(pt2kit::document_text("publish", std::move(report)));
  });
}
