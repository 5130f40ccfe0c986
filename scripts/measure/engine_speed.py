"""SmolLM2 in vLLM: an update through pt2-serve beside vLLM's own ways, and a real trainer's steps under requests."""

import dataclasses
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pt2kit
import safetensors.torch
import torch
import transformers
from engine_server import Server, fresh_logprobs
from timing import Figure, Figures, both, seconds_of
from training import MODEL, TEXT

ROUNDS = 11
State = dict[str, torch.Tensor]


def vllm() -> Figures:
    """Downloads the model, and runs this file beside vLLM, where there is no network."""
    folder = Path("smol")
    transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.bfloat16).save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(MODEL).save_pretrained(folder)
    yield from figures_beside_vllm(__file__, folder)


def figures_beside_vllm(script: str, folder: Path) -> Figures:
    """Runs a script that ends in `print_figures`, in vLLM's own environment."""
    command = [str(Path(__file__).parents[1] / "test-engines"), "vllm", "--", "python", script, str(folder.absolute())]
    for line in subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout.splitlines():
        if line.startswith("{"):
            yield Figure(**json.loads(line))


def print_figures(figures: Figures) -> None:
    """Takes the figures in an empty folder."""
    with tempfile.TemporaryDirectory(dir=".") as scratch:
        os.chdir(scratch)
        for figure in figures:
            print(json.dumps(dataclasses.asdict(figure)), flush=True)
        os.chdir("..")


def anonymous_megabytes(server: Server) -> float:
    """The memory of all the server's processes that is no cache of a file."""
    import psutil

    first = psutil.Process(server.process.pid)
    rollups = [Path(f"/proc/{each.pid}/smaps_rollup").read_text() for each in (first, *first.children(recursive=True))]
    lines = (line.split() for rollup in rollups for line in rollup.splitlines())
    return sum(int(words[1]) for words in lines if words[0] in ("Pss_Anon:", "Pss_Shmem:")) * 1024 / 1e6


def from_rest(work: Callable[[], object]) -> float:
    time.sleep(1.5)  # After each call a vLLM worker spins for a second, which would take a core from the next server.
    return seconds_of(work)


def step(state: State, share: float) -> list[Any]:
    """Moves some values by one unit in the last place, as a small optimizer step does, and returns vLLM's patches."""
    from vllm.distributed.weight_transfer.sparse_nccl_engine import SparseWeightPatch

    patches = []
    for name, tensor in state.items():
        indices = (torch.rand(tensor.numel()) < share).nonzero().flatten()
        tensor.view(-1).view(torch.int16)[indices] ^= 1
        values = tensor.view(-1)[indices]
        patches.append(SparseWeightPatch(name=name, indices=indices, values=values, full_shape=tuple(tensor.shape)))
    return patches


def side_by_side(folder: str, prompt: list[int]) -> Figures:
    from vllm.distributed.weight_transfer.sparse_disk_engine import save_sparse_patches

    state = {
        name: tensor.clone() for name, tensor in safetensors.torch.load_file(f"{folder}/model.safetensors").items()
    }
    model_megabytes = sum(tensor.nbytes for tensor in state.values()) / 1e6
    publisher, version = pt2kit.Publisher("channel"), 0
    publisher.publish(folder, version="0")
    sparse_flags = ["--weight-transfer-config", '{"backend": "sparse_disk"}']
    with (
        Server("vllm", "channel") as ours,
        Server("vllm", folder, sparse_flags, is_stock=True) as sparse,
        Server("vllm", folder, is_stock=True) as reloading,
    ):
        for server in (ours, sparse, reloading):
            server.wait_until_up()
            server.logprobs(prompt)
        stock_megabytes, start_megabytes = anonymous_megabytes(reloading), anonymous_megabytes(ours)
        sparse.request("/init_weight_transfer_engine", {"init_info": {"patch_dir": os.getcwd()}})

        def publish() -> None:
            publisher.publish(state, version=str(version))

        def update_sparsely() -> None:
            sparse.request("/start_weight_update", {})
            sparse.request("/update_weights", {"update_info": {"version": version}})
            sparse.request("/finish_weight_update", {})

        for share in (0.01, 0.001):
            rows = []
            for _ in range(ROUNDS + 1):
                version += 1
                save_sparse_patches(step(state, share), ".", version)
                by_reload = from_rest(lambda: reloading.request("/collective_rpc", {"method": "reload_weights"}))
                by_patch = from_rest(update_sparsely)
                from_rest(publish)
                status = ours.wait_for_status(str(version))
                rows.append((status["prepare_ms"] / 1e3, status["pause_ms"] / 1e3, by_patch, by_reload))
            prepare, pause, by_patch, by_reload = map(statistics.median, zip(*rows[1:], strict=True))
            has_goals, name = share == 0.01, f"SmolLM2 in vLLM, {share:.1%} changed"
            yield Figure(
                f"{name}: sparse_disk over the pause",
                by_patch / pause,
                both(pause, by_patch),
                10 if has_goals else None,
            )
            yield Figure(
                f"{name}: a warm reload over the pause",
                by_reload / pause,
                both(pause, by_reload),
                4 if has_goals else None,
            )
            yield Figure(
                f"{name}: prepare and pause over a warm reload",
                (prepare + pause) / by_reload,
                both(prepare + pause, by_reload),
                at_most=0.5 if has_goals else None,
            )
        sparse.request("/reset_prefix_cache", {})
        if ours.logprobs(prompt) != sparse.logprobs(prompt):
            raise RuntimeError("pt2kit and sparse_disk give different answers")
        megabytes = anonymous_megabytes(ours)
        yield Figure(
            "SmolLM2 in vLLM: host memory beyond a stock server's, over the model",
            (megabytes - stock_megabytes) / model_megabytes,
            f"{start_megabytes:.0f} MB at the start and {megabytes:.0f} MB at the end, against {stock_megabytes:.0f} MB; "
            f"sparse_disk has {anonymous_megabytes(sparse):.0f} MB",
            at_most=0.1,
        )


def under_training(folder: str, prompt: list[int]) -> Figures:
    trainer = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    optimizer, ids = torch.optim.AdamW(trainer.parameters(), lr=1e-6), torch.tensor([prompt])
    shutil.rmtree("channel")
    publisher = pt2kit.Publisher("channel", dtype="bfloat16", files=folder)
    publisher.publish(trainer, version="step 0")
    with Server("vllm", "channel") as server:
        server.wait_for_status("step 0")
        first = server.logprobs(prompt)
        with server.under_load(prompt[:5], 4) as outcomes:
            for number in range(1, 11):
                optimizer.zero_grad()
                trainer(ids, labels=ids).loss.backward()
                optimizer.step()
                publisher.publish(trainer, version=f"step {number}")
                server.wait_for_status(f"step {number}")
        last = server.logprobs(prompt)
    trainer.bfloat16().save_pretrained("trained")
    transformers.AutoTokenizer.from_pretrained(folder).save_pretrained("trained")
    fresh = fresh_logprobs("vllm", "trained", prompt)
    if first == fresh or not outcomes:
        raise RuntimeError("the steps changed nothing, or no request was made")
    name = "ten AdamW steps of SmolLM2 in vLLM"
    yield Figure(f"{name}: failed requests", outcomes.count(False), f"of {len(outcomes)}", at_most=0)
    yield Figure(f"{name}: log-probabilities unlike a fresh engine's", len(last.items() - fresh.items()), at_most=0)


def updates(folder: str) -> Figures:
    torch.manual_seed(0)
    prompt = transformers.AutoTokenizer.from_pretrained(folder)(TEXT).input_ids
    yield from side_by_side(folder, prompt)
    yield from under_training(folder, prompt)


if __name__ == "__main__":
    print_figures(updates(sys.argv[1]))
