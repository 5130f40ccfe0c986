"""Runs vLLM or SGLang on a channel, and keeps its weights current. See `man pt2-serve`."""

from ._model_folder import model_folder

__all__ = ["model_folder"]
