"""The files that providers and gateways give out, each known by its header.

An export names the columns that it has, and the SQL file of its name turns them into the fields of calls.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from fleetmeter_core.text import spelling
from fleetmeter_producers.imports.columns import CellKind


@dataclass(frozen=True)
class Export:
    name: str
    title: str
    # A header that has all of these is this export's.
    marks: Mapping[str, CellKind]
    # Older or narrower downloads lack some of these, which are then null.
    others: Mapping[str, CellKind]

    @property
    def columns(self) -> dict[str, CellKind]:
        return {**self.marks, **self.others}


def _all(kind: CellKind, names: str) -> dict[str, CellKind]:
    return dict.fromkeys(names.split(), kind)


_LITELLM_USAGE = "metadata.usage_object"

EXPORTS = (
    Export(
        "openai_usage",
        "OpenAI's usage export",
        _all("time", "start_time end_time") | _all("whole", "num_model_requests input_tokens"),
        _all("text", "model project_id project_name user_id api_key_id")
        | _all("flag", "batch")
        | _all("keyword", "service_tier")
        | _all("whole", "output_tokens input_cached_tokens input_cache_write_tokens")
        | _all("whole", "input_audio_tokens input_cached_audio_tokens output_audio_tokens")
        | _all("whole", "input_image_tokens input_cached_image_tokens output_image_tokens"),
    ),
    Export(
        "openai_cost",
        "OpenAI's cost export",
        _all("time", "start_time end_time") | _all("money", "amount_value") | _all("keyword", "amount_currency"),
        _all("text", "line_item project_id project_name user_id api_key_id"),
    ),
    Export(
        "anthropic_usage",
        "Anthropic's usage export",
        _all("time", "usage_date_utc") | _all("whole", "usage_input_tokens_no_cache usage_output_tokens"),
        _all("text", "model_version model api_key workspace")
        | _all("keyword", "usage_type context_window inference_geo speed")
        | _all("whole", "usage_input_tokens_cache_write_5m usage_input_tokens_cache_write_1h")
        | _all("whole", "usage_input_tokens_cache_write usage_input_tokens_cache_read web_search_count"),
    ),
    Export(
        "anthropic_cost",
        "Anthropic's cost export",
        _all("time", "usage_date_utc") | _all("money", "cost_usd"),
        _all("text", "model api_key workspace"),
    ),
    Export(
        "openrouter_calls",
        "OpenRouter's activity",
        _all("text", "generation_id model_permaslug") | _all("time", "created_at") | _all("money", "cost_total"),
        _all("whole", "tokens_prompt tokens_cached tokens_completion tokens_reasoning")
        | _all("fraction", "generation_time_ms time_to_first_token_ms")
        | _all("text", "user api_key_name")
        | _all("flag", "cancelled streamed")
        | _all("money", "byok_usage_inference")
        | _all("keyword", "finish_reason_normalized"),
    ),
    Export(
        "openrouter_days",
        "OpenRouter's activity by day",
        _all("time", "date") | _all("whole", "requests") | _all("money", "usage byok_usage"),
        _all("text", "slug model") | _all("whole", "prompt_tokens completion_tokens reasoning_tokens"),
    ),
    Export(
        "litellm",
        "LiteLLM's spend log",
        _all("time", "startTime endTime") | _all("text", "request_id") | _all("money", "spend"),
        _all("text", "model custom_llm_provider api_base team_id user end_user")
        | _all("text", "metadata.user_api_key_team_alias metadata.user_api_key_alias")
        | _all("keyword", "status cache_hit")
        | _all("whole", "prompt_tokens completion_tokens")
        | _all("whole", f"{_LITELLM_USAGE}.prompt_tokens_details.cached_tokens")
        | _all("whole", f"{_LITELLM_USAGE}.cache_read_input_tokens {_LITELLM_USAGE}.cache_creation_input_tokens")
        | _all("whole", f"{_LITELLM_USAGE}.completion_tokens_details.reasoning_tokens"),
    ),
)

MARKS = frozenset(spelling(name) for export in EXPORTS for name in export.marks)


def recognise(header: Sequence[str]) -> Export | None:
    names = set(map(spelling, header))
    return next((export for export in EXPORTS if names.issuperset(map(spelling, export.marks))), None)
