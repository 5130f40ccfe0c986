#pragma once

#include "lib/open/checkpoint_target.h"

namespace pt2kit {

/// transformers' Trainer pickles its settings into this file, with the hub token if it was given one.
constexpr std::string_view kTrainerSettingsName = "training_args.bin";

inline const std::string kTokenizerConfigName = "tokenizer_config.json";

/// The files beside a checkpoint's shards that a channel takes, by their names below its folder.
struct ModelFiles {
  std::vector<Path> files;
  std::vector<std::string> left_out;
};

/// Chooses the files that a loader reads, and those that match a glob of `include`. Any other file of a training folder
/// may hold a secret or private data, so it is left out.
ModelFiles choose_model_files(const InputFiles& inputs, const Checkpoint& checkpoint,
                              const std::vector<std::string>& include);

/// The names to try in a model's folder that cannot be listed.
std::vector<std::string> usual_model_files();

/// Whether a file's name is that of a file of weights.
bool holds_weights(const std::string& name);
/// Whether a delta may add, replace or remove a file of this name: a file that a loader reads, or model code, or the
/// weights of a component.
bool may_be_carried(const std::string& name);

/// The files that make a folder's model what it is, besides the weights that are read as tensors: configs, tokenizers,
/// templates and model code. With `--model`, they are those of that model. `heads` names files of weights at the top of
/// the folder that count too. The result is empty if the source is no folder.
std::map<std::string, Bytes> files_of_model(Operation& operation, const TensorSet& source,
                                            const std::vector<std::string>& heads = {});

/// The files that transformers would let override the tokenizer in `files`, and that `files` lacks. Its releases save
/// a tokenizer in different files, so another tokenizer may have left these behind.
std::vector<std::string> files_overriding_tokenizer(const std::map<std::string, Bytes>& files,
                                                    const std::string& tokenizer_config);

/// The files of weights at the top of a folder that are no copy of its main model, such as `mm_projector.bin`.
std::vector<std::string> heads_among(std::vector<std::string> names);

}  // namespace pt2kit
