"""Run by torchrun: TRL trains SmolLM2 under FSDP2, and publishes each step. It resumes if there is a checkpoint."""

import os
import sys
from pathlib import Path

import accelerate
import datasets
import torch
import torch.distributed as dist
import transformers
import trl
from pt2kit.transformers import PublishCallback
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from training import MODEL, TEXT

STEPS = 6


def turn_on_fsdp(settings: trl.SFTConfig) -> None:
    """accelerate chooses FSDP only for GPUs, though its FSDP2 works over gloo too."""
    state = accelerate.state.AcceleratorState(
        cpu=True, dynamo_plugin=accelerate.utils.TorchDynamoPlugin(), _from_accelerator=True
    )
    state.distributed_type = accelerate.PartialState().distributed_type = accelerate.DistributedType.FSDP
    state.fsdp_plugin = accelerate.FullyShardedDataParallelPlugin(**settings.fsdp_plugin_args)


def main(channel: str) -> None:
    os.environ["ACCELERATE_TORCH_DEVICE"] = "cpu"  # PyTorch cannot load a checkpoint to accelerate's "cpu:0".
    settings = trl.SFTConfig(
        "run",
        max_steps=STEPS,
        save_steps=2,
        logging_steps=1,
        learning_rate=1e-6,
        per_device_train_batch_size=1,
        gradient_checkpointing=False,
        report_to=[],
        use_cpu=True,
        bf16=False,
        fsdp=True,
        fsdp_config={"version": 2},
    )
    turn_on_fsdp(settings)
    trainer = trl.SFTTrainer(
        transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32),
        settings,
        train_dataset=datasets.Dataset.from_dict({"text": [TEXT] * 16}),
        callbacks=[PublishCallback(channel, dtype="bfloat16")],
    )
    trainer.train(resume_from_checkpoint=any(Path("run").glob("checkpoint-*")))
    if not all(hasattr(tensor, "placements") for tensor in trainer.model.state_dict().values()):
        raise RuntimeError("the model is not sharded")
    state = get_model_state_dict(trainer.model, options=StateDictOptions(full_state_dict=True))
    if dist.get_rank() == 0:
        torch.save(state, "trained.pt")


if __name__ == "__main__":
    main(sys.argv[1])
