"""Prints the figures of the chosen groups as one Markdown table. Run it through scripts/compare."""

import os
import sys
from pathlib import Path

import channels
import conversion
import distant_store
import engine_speed
import every_model
import file_speed
import four_bit_speed
import gates
import gpu_budget
import gpu_model
import hub_models
import many
import quantized
import real_models
import tenfold
import trainers
import training
from timing import TABLE_HEADER

GROUPS = {
    group.__name__.replace("_", "-"): group
    for group in (
        file_speed.files,
        file_speed.scale,
        many.many,
        many.many_gates,
        tenfold.tenfold,
        file_speed.in_place,
        file_speed.lora,
        file_speed.resident,
        file_speed.shards,
        gpu_budget.gpu_budget,
        gpu_model.gpu_model,
        training.training,
        trainers.ranks,
        trainers.trl,
        engine_speed.vllm,
        channels.relay,
        channels.small_changes,
        channels.operations,
        channels.followers,
        channels.history,
        distant_store.stores,
        quantized.fp8,
        four_bit_speed.nvfp4,
        four_bit_speed.four_bit_steps,
        quantized.batched_rows,
        quantized.quantized_models,
        gates.blame,
        gates.max_change,
        every_model.every_model,
        conversion.conversion,
        hub_models.refresh,
        hub_models.hub_folders,
        real_models.fill,
        real_models.finetune,
        real_models.package,
        real_models.forward,
    )
}


def main(names: list[str]) -> int:
    if not GROUPS.keys() >= set(names):
        print(f"usage: scripts/compare [{' | '.join(GROUPS)}]...", file=sys.stderr)
        return 2
    folder = Path(os.environ.get("PT2KIT_COMPARE_DIR", Path.home() / ".cache/pt2kit/compare"))
    folder.mkdir(parents=True, exist_ok=True)
    os.chdir(folder)
    print(TABLE_HEADER)
    missed = False
    for name in names or GROUPS:
        for figure in GROUPS[name]():
            print(figure.row(), flush=True)
            missed |= figure.is_missed
    return int(missed)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
