"""Samples of GPUs and servers, as events."""

from datetime import timedelta


def _stretch(start, seconds):
    return {"node": "gpu-1", "started_at": start, "ended_at": start + timedelta(seconds=seconds)}


def gpu_sample(start, seconds=30, **fields):
    return {"type": "gpu_sample", "gpu": "GPU-0", **_stretch(start, seconds), **fields}


def server_sample(start, seconds=30, **fields):
    return {"type": "server_sample", "upstream": "vllm", "model": "smol", **_stretch(start, seconds), **fields}
