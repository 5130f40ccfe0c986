#pragma once

#include "lib/open/checkpoint_target.h"

namespace pt2kit {

/// transformers' Trainer pickles its settings into this file, with the hub token if it was given one.
constexpr std::string_view kTrainerSettingsName = "training_args.bin";

/// The files beside a checkpoint's shards that a channel takes, by their names below its folder.
struct ModelFiles {
  std::vector<Path> files;
  std::vector<std::string> left_out;
};

/// Chooses the files that a loader reads, and those that match a glob of `include`. Any other file of a training folder
/// may hold a secret or private data, so it is left out.
ModelFiles choose_model_files(const InputFiles& inputs, const Checkpoint& checkpoint,
                              const std::vector<std::string>& include);

}  // namespace pt2kit
