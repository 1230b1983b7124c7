"""Small files with the headers that providers' downloads have."""

import json
from datetime import UTC, datetime, timedelta

OPENAI_USAGE = (
    "start_time,end_time,start_time_iso,end_time_iso,project_id,num_model_requests,user_id,api_key_id,model,batch,"
    "service_tier,input_tokens,output_tokens,input_cached_tokens,input_uncached_tokens"
)
OPENAI_COST = (
    "start_time,end_time,start_time_iso,end_time_iso,amount_value,amount_currency,line_item,project_id,project_name"
)
ANTHROPIC_USAGE = (
    "usage_date_utc,model_version,api_key,workspace,usage_type,context_window,usage_input_tokens_no_cache,"
    "usage_input_tokens_cache_write_5m,usage_input_tokens_cache_write_1h,usage_input_tokens_cache_read,"
    "usage_output_tokens,web_search_count,inference_geo,speed"
)
ANTHROPIC_COST = "usage_date_utc,model,workspace,api_key,usage_type,context_window,token_type,cost_usd,cost_type"
OPENROUTER = (
    "generation_id,created_at,cost_total,cost_cache,byok_usage_inference,tokens_prompt,tokens_completion,"
    "tokens_reasoning,tokens_cached,model_permaslug,provider_name,cancelled,streamed,user,generation_time_ms,api_key_name"
)
OPENROUTER_DAYS = "Date,Slug,Usage,BYOK Usage,Requests,Prompt Tokens,Completion Tokens,Reasoning Tokens"


def csv(*lines):
    return "\n".join([*lines, ""])


def december(day):
    """The four columns with which OpenAI gives a day."""
    start = datetime(2026, 12, day, tzinfo=UTC)
    end = start + timedelta(days=1)
    return f"{start.timestamp():.0f},{end.timestamp():.0f},{start.isoformat()},{end.isoformat()}"


def openai_usage(day, calls, input_tokens, output_tokens, cached=0, model="gpt-5", project="proj_a"):
    counts = f"{input_tokens}.0,{output_tokens}.0,{cached}.0,{input_tokens - cached}.0"
    return f"{december(day)},{project},{calls}.0,,key_1,{model},False,default,{counts}"


def quiet(day):
    return december(day) + "," * 11


def spend_log(request_id, second, **fields):
    usage = {"prompt_tokens_details": {"cached_tokens": fields.pop("cached", None)}}
    return {
        "request_id": request_id,
        "spend": 0.25,
        "prompt_tokens": 1000,
        "completion_tokens": 100,
        "startTime": f"2026-12-01 10:00:{second:02}.250",
        "endTime": f"2026-12-01 10:00:{second + 2:02}.250",
        "model": "openai/gpt-5",
        "custom_llm_provider": "openai",
        "api_base": "https://api.openai.com/v1",
        "metadata": {"user_api_key_team_alias": "search", "usage_object": usage},
        "cache_hit": "None",
        "team_id": "4f1c",
        "end_user": "ana",
        "status": "success",
    } | fields


def json_lines(*rows):
    return csv(*map(json.dumps, rows))
