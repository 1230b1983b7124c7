"""The paths that are metered, and the format of each."""

from dataclasses import dataclass
from typing import Literal

from fleetmeter_core.settings.proxy import FormatName
from fleetmeter_producers.wire.chat import ChatParser
from fleetmeter_producers.wire.embeddings import EmbeddingsParser
from fleetmeter_producers.wire.messages import MessagesParser
from fleetmeter_producers.wire.ollama import OllamaParser
from fleetmeter_producers.wire.reply import Parser
from fleetmeter_producers.wire.responses import ResponsesParser

# Whose SDK calls a path, and so how an error must look.
Dialect = Literal["openai", "anthropic", "ollama"]


@dataclass(frozen=True, slots=True)
class Format:
    name: FormatName
    path: str
    operation: str
    parser: type[Parser]
    dialect: Dialect = "openai"
    generates: bool = True
    streams_by_default: bool = False
    # Whether a stream has usage only if stream_options.include_usage asks for it.
    usage_on_request: bool = False


FORMATS = {
    each.path: each
    for each in (
        Format("chat", "/v1/chat/completions", "chat", ChatParser, usage_on_request=True),
        Format("completions", "/v1/completions", "completions", ChatParser, usage_on_request=True),
        Format("responses", "/v1/responses", "responses", ResponsesParser),
        Format("responses", "/v1/responses/compact", "responses", ResponsesParser),
        Format("messages", "/v1/messages", "messages", MessagesParser, "anthropic"),
        Format("embeddings", "/v1/embeddings", "embeddings", EmbeddingsParser, generates=False),
        Format("rerank", "/v1/rerank", "rerank", EmbeddingsParser, generates=False),
        Format("ollama", "/api/chat", "chat", OllamaParser, "ollama", streams_by_default=True),
        Format("ollama", "/api/generate", "completions", OllamaParser, "ollama", streams_by_default=True),
        Format("ollama", "/api/embed", "embeddings", OllamaParser, "ollama", generates=False),
        Format("ollama", "/api/embeddings", "embeddings", OllamaParser, "ollama", generates=False),
    )
}
