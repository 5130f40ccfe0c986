"""The libraries that own each scheme, as judges: each turns float weights into the tensors that it would store."""

import copy
import dataclasses
import importlib
import json
import os
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from harness import checkpoint
from torch import nn

FP8 = torch.float8_e4m3fn
BLOCK_FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}


def awkward(rows, columns, dtype=torch.float32, zeros=True):
    """Rows of very different sizes, one with no negative value, and a corner of zeros."""
    weight = torch.randn(rows, columns) * 10.0 ** torch.randint(-4, 2, (rows, 1))
    weight[-1].abs_()
    if zeros:
        weight[: min(128, rows // 2), :128] = weight[0] = 0
    return weight.to(dtype)


def folder(tensors, config, path="in"):
    Path(path).mkdir(exist_ok=True)
    Path(path, "config.json").write_text(json.dumps({"quantization_config": config}))
    checkpoint(tensors, f"{path}/model.safetensors")


def by_transformers(weight):
    from transformers.integrations.finegrained_fp8 import Fp8Quantize

    rows, columns = weight.shape
    padded = nn.functional.pad(weight, (0, -columns % 128, 0, -rows % 128))
    parts = Fp8Quantize(SimpleNamespace(quantization_config=BLOCK_FP8)).convert({"a.weight": padded})
    return parts | {"a.weight": parts["a.weight"][:rows, :columns]}


def by_vllm(weight, powers_of_two=False):
    """Block by block, with the arithmetic of vLLM's `per_block_cast_to_fp8`."""
    codes = torch.empty(weight.shape, dtype=FP8)
    scales = torch.empty([-(-size // 128) for size in weight.shape])
    for i, j in torch.cartesian_prod(*map(torch.arange, scales.shape)).tolist():
        place = (slice(128 * i, 128 * i + 128), slice(128 * j, 128 * j + 128))
        scale = weight[place].float().abs().max().clamp(min=1e-4) / 448
        scales[i, j] = 2 ** scale.log2().ceil() if powers_of_two else scale
        codes[place] = weight[place].float() * (1 / scales[i, j])
    return {"a.weight": codes, "a.weight_scale_inv": scales}


def decoded_blocks(parts):
    rows, columns = parts["a.weight"].shape
    scales = parts["a.weight_scale_inv"].repeat_interleave(128, 0).repeat_interleave(128, 1)
    return parts["a.weight"].float() * scales[:rows, :columns]


def by_compressed_tensors(weight, settings):
    from compressed_tensors.quantization import QuantizationArgs, quantize, utils

    rules = QuantizationArgs(num_bits=8, **settings)
    rows, columns = weight.shape
    height, width = {"tensor": (rows, columns), "channel": (1, columns), "group": (1, 32), "block": (16, 32)}[
        settings["strategy"]
    ]
    blocks = weight.view(rows // height, height, columns // width, width)
    scale, zero = utils.calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), rules)
    if settings["strategy"] == "tensor":
        scale, zero = scale.view(1), zero.view(1)
    parts = {"a.weight": quantize(weight, scale, zero, rules, dtype=rules.pytorch_dtype()), "a.weight_scale": scale}
    config = {"quant_method": "compressed-tensors", "config_groups": {"g": {"weights": rules.model_dump(mode="json")}}}
    return parts if rules.symmetric else parts | {"a.weight_zero_point": zero}, config


def layer_of(weight):
    model = nn.Sequential(nn.Linear(*reversed(weight.shape), bias=False)).eval()
    model[0].weight = nn.Parameter(weight)
    return model


def by_torchao(model, kind="Int8WeightOnly", **settings):
    from torchao import quantization

    model = copy.deepcopy(model)
    quantization.quantize_(model, getattr(quantization, f"{kind}Config")(**settings))
    return model


def by_pt2e(model, example, per_channel, **weight_spec):
    from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e
    from torchao.testing.pt2e import _xnnpack_quantizer as xnnpack

    settings = xnnpack.get_symmetric_quantization_config(is_per_channel=per_channel)
    settings = dataclasses.replace(settings, weight=dataclasses.replace(settings.weight, **weight_spec))
    graph = torch.export.export(copy.deepcopy(model), (example,)).module()
    observed = prepare_pt2e(graph, xnnpack.XNNPACKQuantizer().set_global(settings))
    observed(example)
    return convert_pt2e(observed)


def load_fbgemm():
    try:
        importlib.import_module("fbgemm_gpu")
    except OSError:
        if "PT2KIT_TORCH" not in os.environ:
            raise
        pytest.skip(f"the pinned FBGEMM is built for the pinned PyTorch, and does not load in {torch.__version__}")


class TableBatched(nn.Module):
    """Tables of 8, 4, 2, 16 and 32 bits, of which two features read the second."""

    IDS = (torch.arange(6, dtype=torch.int32), torch.arange(7, dtype=torch.int32))

    def __init__(self, tables, alignment):
        load_fbgemm()
        import fbgemm_gpu.split_table_batched_embeddings_ops_inference as fbgemm
        from torchrec.pt2.utils import register_fake_classes

        super().__init__()
        register_fake_classes()
        types = [fbgemm.SparseType[name] for name in ("INT8", "INT4", "INT2", "FP16", "FP32")]
        self.bags = fbgemm.IntNBitTableBatchedEmbeddingBagsCodegen(
            [("", *t.shape, kind, fbgemm.EmbeddingLocation.HOST) for t, kind in zip(tables, types, strict=True)],
            device="cpu",
            output_dtype=fbgemm.SparseType.FP32,
            feature_table_map=[0, 1, 1, 2, 3, 4],
            row_alignment=alignment,
        )
        self.bags.initialize_weights()
        self.bags.weights_host.zero_()
        for (codes, params), table, kind in zip(self.bags.split_embedding_weights(), tables, types, strict=True):
            if params is None:
                rows = table.to(kind.as_dtype()).view(torch.uint8)
            else:
                rows, params[:] = torch.ops.fbgemm.FloatToFusedNBitRowwiseQuantizedSBHalf(
                    table, kind.bit_rate()
                ).tensor_split([-4], 1)
            codes[:, : rows.shape[1]] = rows

    def forward(self, ids, offsets):
        return self.bags(ids, offsets)


class Recommender(nn.Module):
    IDS = (torch.tensor([1, 2, 3], dtype=torch.int32), torch.tensor([2, 1], dtype=torch.int32))

    def __init__(self, tables):
        load_fbgemm()
        import torchrec
        from torchrec.quant import EmbeddingBagCollection

        super().__init__()
        configs = [torchrec.EmbeddingBagConfig(*t.shape, name=name, feature_names=[name]) for name, t in tables.items()]
        floats = torchrec.EmbeddingBagCollection(configs)
        floats.load_state_dict({f"embedding_bags.{name}.weight": table for name, table in tables.items()})
        observer = torch.ao.quantization.PlaceholderObserver.with_args
        floats.qconfig = torch.ao.quantization.QConfig(observer(dtype=torch.float), observer(dtype=torch.qint8))
        self.ebc, self.keys = EmbeddingBagCollection.from_float(floats), list(tables)

    def forward(self, ids, lengths):
        import torchrec

        return self.ebc(torchrec.KeyedJaggedTensor(self.keys, ids, lengths=lengths)).values()
