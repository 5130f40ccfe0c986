"""Small language models that an engine can serve, with a tokenizer."""

from pathlib import Path
from typing import Any

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

PROMPT = [(13 * i * i + 5) % 990 + 3 for i in range(150)]  # Long enough for a prefix cache to keep some of it.
SIZES = {
    "vocab_size": 1000,
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 512,
    "initializer_range": 0.04,
}


def tied_llama() -> Any:
    return transformers.LlamaConfig(**SIZES, num_key_value_heads=2, tie_word_embeddings=True)


def save_versions(config: Any, folder: Path) -> list[str]:
    """Saves two models that differ in 2% of their values, and returns their folders."""
    torch.manual_seed(7)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    words = Tokenizer(models.WordLevel({str(index): index for index in range(config.vocab_size)}, unk_token="0"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    folders = [str(folder / name) for name in ("old", "new")]
    for path in folders:
        model.save_pretrained(path)
        transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="2", pad_token="1").save_pretrained(path)
        for parameter in model.parameters():
            parameter.data += (torch.rand(parameter.shape) < 0.02) * 0.15 * torch.randn(parameter.shape)
    return folders
