"""Runs vLLM or SGLang on a channel, and keeps its weights current. See `man pt2-serve`."""
