"""The recordings, each with the counts that its server gave."""

import json
from pathlib import Path

import pytest

# Input, cached and output tokens, as they stand in the recordings. New recordings need them read off again.
COUNTS = {
    "llama_cpp": {
        "chat": (39, 0, 6),
        "chat_stream": (39, 38, 6),
        "chat_stream_one_token": (39, 38, 1),
        "chat_stream_without_usage": (39, 38, 6),
        "chat_stream_two_choices": (39 + 39, 38 + 38, 6 + 6),
        "chat_stream_progress": (39, 38, 6),
        "completions": (15, 0, 6),
        "completions_stream": (15, 14, 6),
        "responses": (38, 30, 6),
        "responses_stream": (38, 37, 6),
        "messages": (39, 30, 6),
        "messages_stream": (39, 38, 6),
    },
    "ollama": {
        "chat": (18, None, 6),
        "chat_stream": (18, None, 6),
        "chat_stream_one_token": (18, None, 1),
        "chat_stream_without_usage": (None, None, None),
        "completions": (24, None, 6),
        "completions_stream": (24, None, 6),
        "responses": (17, 0, 6),
        "responses_stream": (17, 0, 6),
        "messages": (18, None, 6),
        "messages_stream": (18, None, 6),
        "api_chat": (18, None, 6),
        "api_chat_stream": (18, None, 6),
        "api_generate_stream": (24, None, 6),
        "api_embed": (3, None, None),
        "embeddings": (3, None, None),
    },
}


def _load():
    for server, counts in COUNTS.items():
        for line in (Path(__file__).parent / "recordings" / f"{server}.ndjson").read_text().splitlines():
            recording = json.loads(line)
            recording["counts"] = counts[recording["case"]]
            recording["body"] = "".join(text for _, text in recording["chunks"]).encode()
            yield f"{server}/{recording['case']}", recording


RECORDINGS = dict(_load())
each_recording = pytest.mark.parametrize("recording", RECORDINGS.values(), ids=RECORDINGS)
