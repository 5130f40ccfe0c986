#pragma once

#include <deque>
#include <functional>
#include <optional>
#include <set>
#include <utility>
#include "formats/checkpoint/tensor_set.h"
#include "formats/io/input_files.h"
#include "formats/io/output_file.h"
#include "formats/store/transfers.h"
#include "formats/support/fail.h"
#include "pt2kit/changes.h"

namespace pt2kit {

/// What an operation does about an input whose bytes do not match their CRC.
enum class OnDamage : uint8_t {
  fail,
  warn,    // For one that writes nothing, whose answer may show where the damage lies.
  ignore,  // This suits an operation that reads only parts of entries, or that looks for damage itself.
};

struct Location;

/// One run of a command. An operation knows every file that is read and holds back every output, so nothing becomes
/// visible before `finish`. Only one thread may use an operation.
class Operation {
 public:
  explicit Operation(const Execution& execution, OnDamage on_damage = OnDamage::fail,
                     Interrupt* interrupt = thread_interrupt())
      : job_(execution, interrupt), on_damage_(on_damage) {}

  Operation(const Operation&) = delete;
  Operation& operator=(const Operation&) = delete;
  ~Operation() { transfers_->close(); }

  Job& job() { return job_; }
  InputFiles& inputs() { return inputs_; }
  const std::shared_ptr<Transfers>& transfers() const { return transfers_; }
  /// The audit, or null if damage is ignored.
  CrcAudit* audit() { return on_damage_ == OnDamage::ignore ? nullptr : &audit_; }
  Reading reading() { return {inputs_, audit()}; }
  /// Says that the operation moves weights, and under which rules. Call it before opening anything. `excluded` are
  /// the globs of `--exclude`. An operation that only describes its inputs has no rules, and warns where the others
  /// refuse.
  void follow(const ValueRules& rules, std::vector<std::string> excluded = {});
  const ValueRules& rules() const { return rules_; }
  /// Refuses a source that may not be the model that its user means. Without rules, its doubts become warnings.
  void settle_doubts(TensorSet& set) const;

  /// Makes the outputs no more readable than the files that have been opened so far.
  void inherit_permissions();
  /// Who may read the outputs. A resident model keeps that for the undos that it writes.
  const Readers& readers() const { return readers_; }
  void limit_readers(const Readers& readers) { readers_ = readers; }

  void warn(std::string warning) { warnings_.push_back(std::move(warning)); }

  std::vector<std::string> take_warnings() { return std::exchange(warnings_, {}); }
  /// Says which file changes if `path` is a symbolic link, since other links may lead to it too.
  void warn_of_link(const Path& path);

  /// Says that the target is open and locked. Its new version goes to `output`, if anywhere.
  void hold_target(const Path& target, const Path& output) {
    holds_target_ = true;
    if (is_same_file(target, output)) replaced_target_ = output;
  }
  /// Lets an output replace an input that is part of the target.
  void allow_replacing(const Path& path) { replaced_parts_.push_back(path); }
  bool holds_target() const { return holds_target_; }

  /// A file that `finish` will publish, after those created before it. Open all inputs first.
  OutputFile& create(const Path& path, OutputFile::Links links = OutputFile::Links::follow);
  /// Like `create`, for a file that is published before all others.
  OutputFile& create_first(const Path& path);
  void discard_last_output() { outputs_.pop_back(); }
  /// Makes a folder for outputs, unless it exists. The folder is removed again if the outputs are not published. It is
  /// no more open than `original`, the folder that it is a copy of.
  void create_folder(const Path& path, const Path& original = {});
  /// Makes the folders that a file needs below `top`.
  void create_folders_for(const Path& top, const Path& name);
  /// Names a file to remove, because it would be out of date once the outputs are published.
  void remove_afterwards(const Path& path) { outdated_.push_back(path); }
  /// Sets a change to a file where it lies, which `finish` makes last of all. If that change fails, the outputs are
  /// taken back.
  void defer(std::function<void()> update) { update_ = std::move(update); }

  /// Checks that the inputs were sound and stayed the same, lets `judge` refuse the result, and publishes.
  void finish(std::vector<std::string>& warnings, const std::function<void()>& judge = {});

  /// Runs work that follows the point of no return. An error would say that nothing was changed, so a failure is only a
  /// warning.
  template <typename Work>
  void try_afterwards(std::string_view context, const Work& work) noexcept {
    try {
      try {
        work();
      } catch (const Error& error) {
        warn(fmt::format("{}: {}", context, error.what()));
      }
    } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): there is no memory even for the warning.
    }
  }

  /// Keeps a location alive until the operation ends.
  Location& keep(std::shared_ptr<Location> location) { return *kept_locations_.emplace_back(std::move(location)); }
  /// What `locate` has found, by the text that it was given. An entry is null if the search failed.
  std::map<std::string, Location*> locations;
  /// The entry that `locate` has mounted as each CHANNEL@VERSION. Several entries may have one name.
  std::map<std::string, uint64_t> mounted_entries;

 private:
  struct NewFolders {
    std::vector<Path> paths;
    ~NewFolders();
  };

  void claim_output(const Path& path);
  void sync_folders() const;

  Job job_;
  std::shared_ptr<Transfers> transfers_ = std::make_shared<Transfers>(job_);
  OnDamage on_damage_;
  ValueRules rules_;
  bool has_rules_ = false;
  std::vector<std::string> excluded_;
  Readers readers_;
  CrcAudit audit_;
  InputFiles inputs_;
  std::vector<std::shared_ptr<Location>> kept_locations_;
  bool holds_target_ = false;
  Path replaced_target_;  // This target and its parts are the only inputs that an output may replace.
  std::vector<Path> replaced_parts_;
  std::vector<Path> outdated_;
  NewFolders new_folders_;  // The folders are declared before the outputs, which must be removed first.
  std::deque<OutputFile> outputs_;
  std::set<Path> output_paths_;
  std::function<void()> update_;
  std::vector<std::string> warnings_;
};

void refuse_url_as_output(const Path& path);

/// Runs the body of a public function.
template <typename Work>
auto operate(const Execution& execution, OnDamage on_damage, const Work& work) {
  return with_error_kinds([&] {
    Operation operation(execution, on_damage);
    return work(operation);
  });
}

}  // namespace pt2kit
