"""Record the replies in recordings/ from a real llama.cpp and a real Ollama: python -m tests.wire.record"""

import http.client
import json
import time
from pathlib import Path
from urllib.parse import urlsplit

from tests.support.services import MODEL, llama_cpp, ollama

FOLDER = Path(__file__).parent / "recordings"

STREAM = {"stream": True}
USAGE = STREAM | {"stream_options": {"include_usage": True}}
MESSAGES = {"messages": [{"role": "user", "content": "Write a long story about a lighthouse keeper."}]}
CHAT = MESSAGES | {"max_tokens": 6}
PROMPT = {"prompt": "The keeper climbed the stairs of the old lighthouse, and at the top he", "max_tokens": 6}
RESPONSE = {"input": "Write a long story about a harbour.", "max_output_tokens": 6}
NATIVE = {"options": {"num_predict": 6, "temperature": 0}}

BOTH = {
    "chat": ("/v1/chat/completions", CHAT),
    "chat_stream": ("/v1/chat/completions", CHAT | USAGE),
    "chat_stream_one_token": ("/v1/chat/completions", CHAT | USAGE | {"max_tokens": 1}),
    "chat_stream_without_usage": ("/v1/chat/completions", CHAT | STREAM),
    "completions": ("/v1/completions", PROMPT),
    "completions_stream": ("/v1/completions", PROMPT | USAGE),
    "responses": ("/v1/responses", RESPONSE),
    "responses_stream": ("/v1/responses", RESPONSE | STREAM),
    "messages": ("/v1/messages", CHAT),
    "messages_stream": ("/v1/messages", CHAT | STREAM),
}
LLAMA_CPP = {
    "chat_stream_two_choices": ("/v1/chat/completions", CHAT | USAGE | {"n": 2}),
    "chat_stream_progress": (
        "/v1/chat/completions",
        CHAT | USAGE | {"return_progress": True, "timings_per_token": True},
    ),
}
OLLAMA = {
    "api_chat": ("/api/chat", MESSAGES | NATIVE | {"stream": False}),
    "api_chat_stream": ("/api/chat", MESSAGES | NATIVE),
    "api_generate_stream": ("/api/generate", {"prompt": PROMPT["prompt"]} | NATIVE),
    "api_embed": ("/api/embed", {"input": "A lighthouse.", "dimensions": 4}),
    "embeddings": ("/v1/embeddings", {"input": "A lighthouse.", "dimensions": 4}),
}


def record(url, path, fields):
    request = {"model": MODEL, "temperature": 0} | fields
    connection = http.client.HTTPConnection(urlsplit(url).netloc)
    sent_at = time.monotonic()
    connection.request("POST", path, json.dumps(request), {"content-type": "application/json"})
    reply, chunks = connection.getresponse(), []
    assert reply.status == 200, (path, reply.read())
    while data := reply.read1():
        chunks.append([round(time.monotonic() - sent_at, 4), data.decode()])
    connection.close()
    return {"path": path, "request": request, "content_type": reply.headers["content-type"], "chunks": chunks}


def main():
    for name, server, cases in (("llama_cpp", llama_cpp, BOTH | LLAMA_CPP), ("ollama", ollama, BOTH | OLLAMA)):
        with server() as url:
            lines = [json.dumps({"case": case} | record(url, *request)) + "\n" for case, request in cases.items()]
        (FOLDER / f"{name}.ndjson").write_text("".join(lines))


if __name__ == "__main__":
    main()
