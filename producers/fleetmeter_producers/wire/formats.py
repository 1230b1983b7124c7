"""The paths that are metered, and the format of each."""

from dataclasses import dataclass
from typing import Literal

from fleetmeter_producers.wire.chat import ChatParser
from fleetmeter_producers.wire.messages import MessagesParser
from fleetmeter_producers.wire.ollama import OllamaParser
from fleetmeter_producers.wire.reply import Parser
from fleetmeter_producers.wire.responses import ResponsesParser
from fleetmeter_producers.wire.sglang import SglangParser
from fleetmeter_producers.wire.usage import UsageParser

# Whose SDK calls a path, and so how an error must look.
Dialect = Literal["openai", "anthropic", "ollama"]


@dataclass(frozen=True, slots=True)
class Format:
    # A FormatName of the settings or, for a path that is metered by time, that path.
    name: str
    path: str
    operation: str
    parser: type[Parser]
    dialect: Dialect = "openai"
    generates: bool = True
    streams_by_default: bool = False
    # Whether a stream has usage only if stream_options.include_usage asks for it.
    usage_on_request: bool = False
    # Whether the body's length and its top-level limits bound the call's tokens.
    bounded: bool = True
    # Whether the body may be something other than JSON, such as a form with a file.
    takes_files: bool = False


def timed_format(path: str) -> Format:
    """For a path that an upstream's `timed_paths` lets through."""
    return Format(path, path, path, UsageParser, bounded=False, takes_files=True)


def _prompt_only(name: str, operation: str, *paths: str) -> list[Format]:
    return [Format(name, path, operation, UsageParser, generates=False) for path in paths]


FORMATS = {
    each.path: each
    for each in (
        Format("chat", "/v1/chat/completions", "chat", ChatParser, usage_on_request=True),
        Format("completions", "/v1/completions", "completions", ChatParser, usage_on_request=True),
        Format("responses", "/v1/responses", "responses", ResponsesParser),
        Format("responses", "/v1/responses/compact", "responses", ResponsesParser),
        Format("messages", "/v1/messages", "messages", MessagesParser, "anthropic"),
        *_prompt_only("embeddings", "embeddings", "/v1/embeddings"),
        *_prompt_only("rerank", "rerank", "/v1/rerank", "/v2/rerank"),
        *_prompt_only("score", "score", "/v1/score"),
        *_prompt_only("score", "classify", "/classify"),
        Format("score", "/v1/decisions", "decisions", UsageParser, bounded=False),
        Format("score", "/v1/systemone", "decisions", UsageParser, bounded=False),
        Format("audio", "/v1/audio/transcriptions", "transcription", UsageParser, bounded=False, takes_files=True),
        Format("audio", "/v1/audio/translations", "translation", UsageParser, bounded=False, takes_files=True),
        # SageMaker's one route, which takes the body of any other.
        Format("invocations", "/invocations", "invocations", ChatParser, usage_on_request=True, bounded=False),
        *_prompt_only("vllm", "embeddings", "/v2/embed"),
        *_prompt_only("vllm", "pooling", "/pooling"),
        *_prompt_only("vllm", "score", "/generative_scoring"),
        Format("vllm", "/v1/chat/completions/batch", "chat", ChatParser, bounded=False),
        Format("vllm", "/inference/v1/generate", "completions", ChatParser, usage_on_request=True, bounded=False),
        Format("vllm", "/cohere/v2/chat", "chat", UsageParser, bounded=False),
        *_prompt_only("sglang", "embeddings", "/encode"),
        *_prompt_only("sglang", "classify", "/v1/classify"),
        Format("sglang", "/generate", "completions", SglangParser, bounded=False),
        Format("ollama", "/api/chat", "chat", OllamaParser, "ollama", streams_by_default=True),
        Format("ollama", "/api/generate", "completions", OllamaParser, "ollama", streams_by_default=True),
        Format("ollama", "/api/embed", "embeddings", OllamaParser, "ollama", generates=False),
        Format("ollama", "/api/embeddings", "embeddings", OllamaParser, "ollama", generates=False),
    )
}
