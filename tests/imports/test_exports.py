import io
import json
import os
from csv import DictWriter
from decimal import Decimal

import pytest

from tests.imports import exports
from tests.imports.exports import csv, december, json_lines, openai_usage, quiet, spend_log
from tests.support.books import call, ndjson, utc

OPENAI = csv(
    exports.OPENAI_USAGE,
    openai_usage(29, 1500, 3_000_000, 200_000, cached=1_000_000),
    quiet(30),
    openai_usage(31, 500, 1_000_000, 100_000),
)
SPEND_LOG = (
    spend_log("a", 0, cached=800),
    spend_log("b", 5, status="failure", spend=0.0, prompt_tokens=0, completion_tokens=0),
    spend_log("c", 9, model="hosted_vllm/smol", custom_llm_provider="hosted_vllm", api_base="http://gpu-1:8000/v1"),
    spend_log("a_cache_hit1", 20, cache_hit="True", spend=0.0),
)


def test_a_row_of_openai_is_many_calls_of_its_own_day_in_any_zone(cli):
    cli("billing set --timezone Europe/Berlin")
    rates = "--per-million-input 2 --per-million-cached 0 --per-million-output 10"
    cli(f"provider model openai gpt-5 {rates} --from 2026-01-01")
    cli("provider model openai gpt-5 --above-input-tokens 272k --per-million-input 4 --from 2026-01-01")
    cli.write("usage.csv", OPENAI)
    assert cli("import usage.csv").startswith("2 rows: 2 stored, 0 repeated, 0 rejected.\nRead as OpenAI's usage")

    [row] = cli.rows("usage --since 2026-12-01 --until 2027-01-01")
    assert (row["tenant"], row["calls"], Decimal(row["cost"]), Decimal(row["seconds"])) == ("proj_a", 2000, 9, 0)
    assert cli.books.rows("SELECT sum(calls), sum(queued_ms_count) FROM node_speed") == [(2000, 0)]
    assert "0 stored, 2 repeated, 0 rejected." in cli("import usage.csv")
    cli("verify")


def test_anthropic_has_its_cache_apart_and_says_which_rows_are_long_prompts(cli):
    rates = "--per-million-input 3 --per-million-cached 0.3 --per-million-cache-write 3.75 --per-million-output 15"
    cli(f"provider model anthropic claude-sonnet-4-5 {rates} --from 2026-01-01")
    cli("provider model anthropic claude-sonnet-4-5 --above-input-tokens 200k --per-million-input 6 --from 2026-01-01")
    start = "claude-sonnet-4-5,ci,Default,standard"
    rows = (
        f"2026-12-01,{start},≤ 200k,1000000,0,0,0,100000,0,not_available,",
        f"2026-12-02,{start},≤ 200k,100000,200000,0,5000000,0,0,global,standard",
        f"2026-12-03,{start},> 200k,500000,0,0,0,0,0,global,standard",
    )
    cli.write("usage.csv", csv(exports.ANTHROPIC_USAGE, *rows))
    # Options that made earlier releases misread it change nothing.
    output = cli("import usage.csv --map input_tokens=usage_input_tokens_no_cache --map tenant=api_key")
    assert "It has its own input_tokens." in output
    assert cli.books.rows("SELECT tenant, input_tokens, cost FROM calls ORDER BY ended_at") == [
        ("ci", 1_000_000, Decimal("4.50")),
        ("ci", 5_300_000, Decimal("2.55")),
        ("ci", 500_000, Decimal("3.00")),
    ]


def test_rows_of_an_hour_keep_their_hour_and_all_that_is_billed(cli):
    row = "2026-12-01 23:00,claude-opus-5,ci,Default,batch,≤ 200k,10,20,30,40,5,2,us,"
    cli.write("usage.csv", csv(exports.ANTHROPIC_USAGE, row))
    cli("import usage.csv")
    assert cli.books.rows("SELECT strftime(ended_at, '%d %H:%M'), service_tier, region, quantities FROM calls") == [
        ("01 23:30", "batch", "us", {"cache_write_1h_tokens": 30, "web_searches": 2})
    ]


@pytest.mark.parametrize(
    ("lines", "expected"),
    [
        pytest.param(
            [
                exports.OPENAI_COST,
                f'{december(1)},0E-6176,usd,"gpt-5-2025-08-07, cached input",proj_a,Search',
                f'{december(1)},1.250000000000000000000000,usd,"gpt-5-2025-08-07, input",proj_a,Search',
                f'{december(1)},1.25,usd,"gpt-5-2025-08-07,\xa0output",proj_a,Search',
                f"{december(1)},0.005,usd,file search tool calls,proj_a,Search",
                f"{december(2)},,,,,",
            ],
            [("Search", "(no model)", 0, Decimal("0.005")), ("Search", "gpt-5-2025-08-07", 0, Decimal("2.5"))],
            id="OpenAI's costs",
        ),
        pytest.param(
            [
                exports.ANTHROPIC_COST,
                "2026-12-01,Claude Sonnet 4.5,Ops,ci,message,≤ 200k,input_no_cache,3.00,token",
                "2026-12-01,Claude Sonnet 4.5,Ops,ci,message,≤ 200k,output,1.50,token",
                "2026-12-01,--,Ops,ci,--,--,--,0.02,web_search",
            ],
            [("Ops", "(no model)", 0, Decimal("0.02")), ("Ops", "claude-sonnet-4-5", 0, Decimal("4.5"))],
            id="Anthropic's costs",
        ),
        pytest.param(
            [
                exports.OPENROUTER,
                "gen-1,2026-12-01 05:04:04.916,0.000377,-0.0001,0,4712,1258,0,4000,z/glm,Z,false,true,,5559,prod",
                "gen-2,2026-12-01 05:04:04.916,0.01,,0.2,10,5,0,0,z/glm,Z,true,true,,100,prod",
            ],
            [("prod", "z/glm", 2, Decimal("0.210377"))],
            id="OpenRouter's calls",
        ),
        pytest.param(
            [exports.OPENROUTER_DAYS, '"2026-12-01 00:00:00","z/glm","430.07","0","4115","70965665","3009973","0"'],
            [("default", "z/glm", 4115, Decimal("430.07"))],
            id="OpenRouter's days",
        ),
    ],
)
def test_what_a_provider_says_that_it_cost_is_kept(cli, lines, expected):
    cli.write("bill.csv", csv(*lines))
    assert "0 repeated, 0 rejected." in cli("import bill.csv")
    sums = "sum(coalesce(summed_calls, 1)), sum(reported_cost)"
    assert cli.books.rows(f"SELECT tenant, model, {sums} FROM calls GROUP BY ALL ORDER BY model") == expected


def spend_log_csv(*rows):
    text = io.StringIO()
    writer = DictWriter(text, list(rows[0]))
    writer.writeheader()
    writer.writerows(row | {"metadata": json.dumps(row["metadata"] | {"notes": "x" * 2000})} for row in rows)
    return text.getvalue()


@pytest.mark.parametrize("written", [json_lines, spend_log_csv, lambda *rows: json.dumps(rows)])
def test_litellm_has_single_calls_and_the_local_ones_are_local(cli, written):
    cli.write("spend", written(*SPEND_LOG))
    assert "4 stored" in cli("import spend")
    columns = "id, tenant, user, node, model, locality, outcome, input_tokens, cached_tokens, seconds, reported_cost"
    assert cli.books.rows(f"SELECT {columns} FROM calls ORDER BY ended_at") == [
        ("a", "search", "ana", "litellm", "gpt-5", "remote", "ok", 1000, 800, 2, Decimal("0.25")),
        ("b", "search", "ana", "litellm", "gpt-5", "remote", "error", 0, None, 2, 0),
        ("c", "search", "ana", "gpu-1", "smol", "local", "ok", 1000, None, 2, None),
        ("a_cache_hit1", "search", "ana", "litellm", "gpt-5", "remote", "ok", None, None, None, 0),
    ]
    cli.write("more", written(SPEND_LOG[0], spend_log("d", 1)))
    assert "2 rows: 1 stored, 1 repeated, 0 rejected." in cli("import more")


def test_an_export_is_not_stored_on_top_of_metered_calls_unless_asked(cli):
    metered = call(provider="cloud", model="gpt-5-2025-08-07", sent_at=None, ended_at=utc("2026-12-29T23:59"))
    cli.write("metered.ndjson", ndjson(metered))
    cli("import metered.ndjson")
    cli.write("usage.csv", OPENAI)
    output = cli("import usage.csv")
    assert "2 rows: 1 stored, 0 repeated, 0 rejected, 1 left out.\nLeft out line 2: " in output
    assert "already, from cloud. `fleetmeter reconcile`" in output
    assert "1 stored, 1 repeated" in cli("import usage.csv --on-top")
    assert "0 stored, 2 repeated, 0 rejected." in cli("import usage.csv")


@pytest.mark.parametrize(
    "lines",
    [
        pytest.param([exports.OPENAI_USAGE, openai_usage(31, 200, 5, 5, project="proj_b")], id="grouped another way"),
        pytest.param([exports.OPENAI_COST, f'{december(31)},2,usd,"gpt-5, input",,'], id="its cost"),
        pytest.param([exports.OPENAI_COST, f"{december(31)},2,usd,,,"], id="its cost with no model"),
    ],
)
def test_another_download_of_the_same_days_doubles_nothing(cli, lines):
    cli.write("usage.csv", OPENAI)
    cli("import usage.csv")
    cli.write("other.csv", csv(*lines))
    assert "0 stored, 0 repeated, 0 rejected, 1 left out." in cli("import other.csv")


def test_a_day_that_was_not_over_waits_for_a_later_download(cli):
    cli.write("usage.csv", OPENAI)
    os.utime(cli.folder / "usage.csv", (0, utc("2026-12-31T15:00").timestamp()))
    assert "Left out 1 row whose time was not over yet." in cli("import usage.csv")
    cli.write("usage.csv", OPENAI.replace(",500.0,", ",700.0,"))
    assert "1 stored, 1 repeated, 0 rejected." in cli("import usage.csv")
    assert cli.books.rows("SELECT sum(summed_calls) FROM calls") == [(2200,)]


def test_rows_that_an_earlier_release_stored_as_single_calls_are_not_doubled(cli):
    # Without the column that counts the calls, the file is read as any log, and so as it used to be.
    cli.write("old.csv", OPENAI.replace("num_model_requests", "unknown").replace("input_cached", "input_other"))
    options = "--set tenant=acme --set provider=openai --set node=history"
    assert "2 stored" in cli(f"import old.csv {options}")
    cli.write("usage.csv", OPENAI.replace(quiet(30), openai_usage(30, 1, 1, 1)))
    assert "1 stored, 0 repeated, 0 rejected, 2 left out.\nLeft out lines 2, 4:" in cli(f"import usage.csv {options}")


def test_a_spend_log_that_an_earlier_release_stored_is_not_doubled(cli):
    cli.write("old.csv", spend_log_csv(*SPEND_LOG).replace("request_id", "unknown"))
    cli("import old.csv --set tenant=acme --set node=history --map provider=custom_llm_provider --map status=")
    cli.write("longer.csv", spend_log_csv(*SPEND_LOG, spend_log("e", 30)))
    assert "1 stored, 0 repeated, 0 rejected, 4 left out." in cli("import longer.csv")


def test_a_figure_that_is_missing_or_unreadable_rejects_its_row(cli):
    cli.write("spend.csv", spend_log_csv(*SPEND_LOG).replace('"{""user', '"{user', 1).replace(",0.0,", ",n/a,", 1))
    assert cli("import spend.csv").splitlines()[1:3] == [
        "Rejected line 2: metadata is not JSON.",
        "Rejected line 3: spend is empty.",
    ]


def test_a_row_without_a_model_names_the_remedy(cli):
    cli.write("usage.csv", csv(exports.OPENAI_USAGE, openai_usage(1, 5, 5, 5, model="")))
    assert "Line 2: model is empty. Download the file grouped by model" in cli.error("import", "usage.csv")
    assert "1 stored" in cli("import usage.csv --set model=gpt-5 --set tag.env=prod")
    assert cli.books.rows("SELECT model, tags FROM calls") == [("gpt-5", {"env": "prod", "provider_key": "key_1"})]


SET = "--set tenant=acme --set provider=anthropic --set model=claude --set node=history"


def test_cache_counts_under_another_tools_name_need_a_word_on_the_input(cli):
    usage = {"input_tokens": 100, "cache_read_input_tokens": 60, "cache_creation_input_tokens": 30}
    cli.write("log.jsonl", json_lines({"timestamp": "2026-12-01T10:00Z", "usage": usage}))
    assert "usage.cache_read_input_tokens in the input" in cli.error("import", "log.jsonl", *SET.split())
    cli(f"import log.jsonl {SET} --cache apart")
    assert cli.books.rows("SELECT input_tokens, cached_tokens, cache_write_tokens FROM calls") == [(190, 60, 30)]
    # Earlier releases left those columns out, and gave the row this same id.
    output = cli(f"import log.jsonl {SET} --map cached_tokens= --map cache_write_tokens=")
    assert "0 stored" in output
    assert "usage.cache_read_input_tokens was not read, so the cost may be wrong." in output


def test_a_row_with_more_cache_than_input_casts_doubt_on_the_others(cli):
    cli.write("log.csv", csv("ended_at,input_tokens,cached_tokens", "2026-12-01,100,60", "2026-12-02,10,5000"))
    assert "line 3 has more cached tokens than input tokens. Give --cache" in cli.error(
        "import", "log.csv", *SET.split()
    )
    assert "1 would be stored, 0 repeated, 1 rejected" in cli(f"import log.csv {SET} --cache included --dry-run")
    cli(f"import log.csv {SET} --cache apart")
    assert cli.books.rows("SELECT sum(input_tokens) FROM calls") == [(5170,)]
