/* The C interface: the commands, and a resident model. See pt2kit(7).
 *
 * A function that fails returns NULL or -1, and pt2kit_last_error then says why. A model may be used from any thread.
 * The functions that free accept NULL. */
#ifndef PT2KIT_PT2KIT_H_
#define PT2KIT_PT2KIT_H_

/* NOLINTBEGIN(modernize-*,readability-identifier-naming): this is C. */
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif
#pragma GCC visibility push(default)

/* Include dlpack.h to look inside these. */
struct DLTensor;
struct DLManagedTensor;
struct DLManagedTensorVersioned;

typedef struct pt2kit_model pt2kit_model;
typedef struct pt2kit_delta pt2kit_delta;
typedef struct pt2kit_lease pt2kit_lease;
typedef struct pt2kit_loan pt2kit_loan;
typedef struct pt2kit_publisher pt2kit_publisher;
typedef struct pt2kit_part pt2kit_part;
typedef struct pt2kit_reader pt2kit_reader;

/* An option is named as the command's flag is, such as {"device", "cuda:1"} or {"place", "emb=cpu"}. A switch takes
 * NULL. */
typedef struct pt2kit_option {
  const char* name;
  const char* value;
} pt2kit_option;

/* The calling thread's last failure. */
const char* pt2kit_last_error(void);
/* The kind of that failure, such as "not_found" or "wrong_base". pt2(1) lists them. */
const char* pt2kit_last_error_kind(void);
/* The warnings of the calling thread's last load, attach, prepare or pull, one a line. */
const char* pt2kit_last_warnings(void);

/* While the calling thread is in a long call, or waits for a lease or a commit, `is_interrupted` is called on it about
 * 20 times a second. If that returns nonzero the call fails as "cancelled", having changed nothing. NULL ends this. */
void pt2kit_set_interrupt(int (*is_interrupted)(void));

/* Called from any worker, one call at a time. If it returns nonzero the command fails as "cancelled". */
typedef int (*pt2kit_progress)(void* context, uint64_t done_bytes, uint64_t total_bytes);

/* Runs a command such as "apply-delta", and returns what it prints with --json. Give that to free(). A positional
 * argument is an option with its name in lower case, such as {"target", "model.pt2"}. `progress` may be NULL. */
char* pt2kit_run(const char* command, const pt2kit_option* options, size_t option_count, pt2kit_progress progress,
                 void* context);

/* Lends tensors with no copy. Until the loan is freed, its path goes wherever a source or a delta does. Their memory
 * must stay valid and unchanged during each call that is given the path, and GPU work that writes it must have
 * finished. A NULL tensor stands for a value of a state dict that is no tensor. */
pt2kit_loan* pt2kit_lend(const char* const* names, const struct DLTensor* const* tensors, size_t count);
/* A rank's memory for a slice of the tensor `name`. `origin` has one number for each of the slice's dimensions. A slice
 * may be empty, and a name may have several. If `whole_shape` is NULL, `tensor` is as for pt2kit_lend. */
typedef struct pt2kit_lent_slice {
  const char* name;
  const struct DLTensor* tensor;
  const int64_t* origin;
  const int64_t* whole_shape;
  size_t whole_rank;
} pt2kit_lent_slice;
/* As pt2kit_lend, for pt2kit_prepare_part. */
pt2kit_loan* pt2kit_lend_slices(const pt2kit_lent_slice* slices, size_t count);
const char* pt2kit_loan_path(const pt2kit_loan* loan);
void pt2kit_loan_free(pt2kit_loan* loan);

/* Adds versions to a channel, and keeps the newest weights in memory. It takes the options of "publish" that hold for
 * every version, such as "dtype". */
pt2kit_publisher* pt2kit_publisher_open(const char* channel, const pt2kit_option* options, size_t option_count);
/* As pt2kit_run, with one of "source", "delta" and "revert", and perhaps "new-version", "if-at", "meta", "snapshot",
 * "adds-snapshot", "source-files", "dry-run" and "threads". */
char* pt2kit_publish(pt2kit_publisher* publisher, const pt2kit_option* options, size_t option_count,
                     pt2kit_progress progress, void* context);
/* Each rank of a sharded trainer prepares and writes a part, and one rank commits them all. This reads the slices that
 * the option "source" lends, and takes the other options of pt2kit_publish and "afresh". With the switch "next" the
 * part follows the publisher's last part, which need not be written yet; if that would mean waiting for the store, it
 * fails as "conflict". */
pt2kit_part* pt2kit_prepare_part(pt2kit_publisher* publisher, const pt2kit_option* options, size_t option_count,
                                 pt2kit_progress progress, void* context);
/* What happened to the rank's values, as JSON. Give that to free(). If its list "peaks" is not empty, as for NVFP4, the
 * part is not ready: prepare it again with the option "peaks", a JSON list of the largest of all ranks' numbers. */
char* pt2kit_part_report(const pt2kit_part* part);
/* Stores a part, and returns a text that describes it. Give that to free(). */
char* pt2kit_write_part(pt2kit_publisher* publisher, const pt2kit_part* part);
void pt2kit_part_free(pt2kit_part* part);
/* As pt2kit_publish, for the descriptions of all parts. If the report has "snapshot_due", the ranks should prepare
 * their next parts with "adds-snapshot". */
char* pt2kit_commit_parts(pt2kit_publisher* publisher, const char* const* descriptions, size_t count,
                          const pt2kit_option* options, size_t option_count);
void pt2kit_publisher_free(pt2kit_publisher* publisher);

/* Opens an archive, a checkpoint or a channel's version for a program that has a loader of its own. Unless `entry` is 0
 * it is the number of the channel's entry to read. Only one thread at a time may use the reader. */
pt2kit_reader* pt2kit_reader_open(const char* source, uint64_t entry);
/* The source's "tensors", and for a "channel" the entry that is read, as JSON. Give that to free(). */
char* pt2kit_reader_describe(const pt2kit_reader* reader);
/* Reads `count` elements of the tensor at `index`, from the element `first` on, in row-major order. */
int pt2kit_reader_read(pt2kit_reader* reader, size_t index, int64_t first, int64_t count, void* out, size_t out_bytes);
void pt2kit_reader_free(pt2kit_reader* reader);

pt2kit_model* pt2kit_load(const char* archive, const pt2kit_option* options, size_t option_count);

/* The caller's own memory for the weight `name`, or for a box of it. `origin` has one number for each dimension, and is
 * NULL if the tensor is the whole weight. */
typedef struct pt2kit_slice {
  const char* name;
  const struct DLTensor* tensor;
  const int64_t* origin;
} pt2kit_slice;

/* As pt2kit_load, into memory that must outlive the model. GPU work that uses that memory must have finished. */
pt2kit_model* pt2kit_attach(const char* source, const pt2kit_slice* slices, size_t slice_count,
                            const pt2kit_option* options, size_t option_count);
/* Checks that no other program has changed the live values. Returns a report as "verify" does. Give that to free(). */
char* pt2kit_model_verify(pt2kit_model* model);
/* Tensors and leases outlive this call. */
void pt2kit_model_free(pt2kit_model* model);
/* The version, or NULL if none is recorded. The text is valid until the calling thread asks again. */
const char* pt2kit_model_version(const pt2kit_model* model);
/* 1 if the weights have changed in a way that the version does not name, else 0. */
int pt2kit_model_modified(const pt2kit_model* model);

size_t pt2kit_tensor_count(const pt2kit_model* model);
const char* pt2kit_tensor_name(const pt2kit_model* model, size_t index);
/* The live weight, with no copy. It keeps its memory alive until its deleter is called. An empty one has no data. */
struct DLManagedTensorVersioned* pt2kit_tensor(const pt2kit_model* model, const char* name);
/* As pt2kit_tensor, for consumers from before DLPack 1.0. */
struct DLManagedTensor* pt2kit_tensor_unversioned(const pt2kit_model* model, const char* name);
/* The tensor's DLPack device type and index. */
int pt2kit_tensor_device(const pt2kit_model* model, const char* name, int32_t* type, int32_t* index);
/* Returns 1 and says where this rank's rows lie if the tensor is sharded, and 0 if it is whole. */
int pt2kit_tensor_shard(const pt2kit_model* model, const char* name, int64_t* first_row, int64_t* total_rows);
/* Views of a folder's main weights under the names that transformers gives them as it loads, where those differ. A
 * tensor of fused experts is one view of the experts' own tensors. */
size_t pt2kit_converted_count(const pt2kit_model* model);
const char* pt2kit_converted_name(const pt2kit_model* model, size_t index);
struct DLManagedTensorVersioned* pt2kit_converted_tensor(const pt2kit_model* model, size_t index);

/* No commit runs while a lease is held. Its holder must not take another, prepare or commit. */
pt2kit_lease* pt2kit_lease_take(const pt2kit_model* model);
/* As pt2kit_lease_take, but it fails as "conflict" instead of waiting for a commit. */
pt2kit_lease* pt2kit_lease_try(const pt2kit_model* model);
/* Makes the next commit wait for all that a cudaStream_t holds when the lease is freed. Freeing it does not wait. `gpu`
 * is the stream's device, or -1 if the model is on just one. GPU work on other streams must finish under the lease. */
int pt2kit_lease_cover(pt2kit_lease* lease, void* stream, int32_t gpu);
void pt2kit_lease_free(pt2kit_lease* lease);

pt2kit_delta* pt2kit_prepare(const pt2kit_model* model, const char* const* paths, size_t path_count,
                             const pt2kit_option* options, size_t option_count);
/* If a GPU fails halfway the error says so, and from then on the model refuses leases, tensors and updates. */
int pt2kit_commit(pt2kit_model* model, pt2kit_delta* delta);
/* The version that the weights have once it is committed, or NULL. Valid until the calling thread asks again. */
const char* pt2kit_delta_version(const pt2kit_delta* delta);
void pt2kit_delta_free(pt2kit_delta* delta);
/* Prepares the way to a channel's newest version, or to the option "at", as one delta. */
pt2kit_delta* pt2kit_prepare_pull(const pt2kit_model* model, const char* channel, const pt2kit_option* options,
                                  size_t option_count);
/* Prepares a pull and commits it. Returns 1, or 0 if the weights were that version already. */
int pt2kit_pull(pt2kit_model* model, const char* channel, const pt2kit_option* options, size_t option_count);
/* The number of the channel's entry that a prepared pull reaches, or 0. The option "at" takes it as "#NUMBER". */
uint64_t pt2kit_delta_entry(const pt2kit_delta* delta);
/* Returns 1 for a prepared pull that found nothing new, and else 0. */
int pt2kit_delta_is_idle(const pt2kit_delta* delta);

/* Gets each event of a follower as one line of JSON, as "pt2 pull --follow --json" prints it. The event "updated" comes
 * first for each new version. If the function returns nonzero for that event, the follower fails, and sends it again.
 */
typedef int (*pt2kit_follow_event)(void* context, const char* json);
/* Pulls each new version on the calling thread, until the function of pt2kit_set_interrupt stops it, and then returns
 * 0. It takes the options of a pull, and "interval", "status-file", "report", "exec" and "exec-timeout". */
int pt2kit_follow(pt2kit_model* model, const char* channel, const pt2kit_option* options, size_t option_count,
                  pt2kit_follow_event on_event, void* context);
/* Brings the caller's weights to the "entry" of a JSON object, which also has its "version" and "entry_id". It answers
 * with a JSON object that is valid until the next call: either {"error": {"kind", "message"}}, or {"status": {...}}
 * with more members for the status file. */
typedef const char* (*pt2kit_update)(void* context, const char* goal);
/* As pt2kit_follow, for weights that `update` keeps current. It takes "at", "interval", "status-file" and "report", and
 * "version" and "entry-id" for what the weights are at first. `update` is also called once for that entry. */
int pt2kit_follow_with(pt2kit_update update, const char* channel, const pt2kit_option* options, size_t option_count,
                       pt2kit_follow_event on_event, void* context);
/* Frees the memory that is kept for the next delta. */
int pt2kit_release_staging(pt2kit_model* model);

#pragma GCC visibility pop
#ifdef __cplusplus
}
#endif
/* NOLINTEND(modernize-*,readability-identifier-naming) */

#endif
