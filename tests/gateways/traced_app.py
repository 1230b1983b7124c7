"""A program that the official SDK and OpenAI instrumentation trace. It has a process to itself, since they patch it.

Its arguments are a prompt and the base URLs to call. The exporter's settings come from the environment.
"""

import contextlib
import sys

import openai
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.instrumentation.genai.openai import OpenAIInstrumentor
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor

provider = TracerProvider()
provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
OpenAIInstrumentor().instrument(tracer_provider=provider)

prompt, *urls = sys.argv[1:]
for url in urls:
    create = openai.OpenAI(base_url=url, api_key="sk-search", max_retries=0).chat.completions.create
    asked = {"model": "smol", "messages": [{"role": "user", "content": prompt}], "max_tokens": 5}
    with provider.get_tracer("app").start_as_current_span("a step of the program"):
        create(**asked)
        list(create(**asked, stream=True, stream_options={"include_usage": True}))
        with contextlib.suppress(openai.BadRequestError):
            create(**asked | {"messages": [{"role": "user", "content": prompt * 1000}]})
provider.shutdown()
