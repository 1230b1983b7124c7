"""November 2026 in Berlin, 720 hours, in EUR. Every figure here was worked out on paper, without the code.

Hardware
    owned    7,200.00 a month for 8 GPUs, so 1.25 a GPU-hour. llama has 6 of them, coder 1.5 and embed 0.5
    rented   2 GPUs at 2.50, so 5.00 an hour: 3,600.00
    spot     1 GPU, 48 h at 0.90 and 24 h at 1.10: 69.60
    bill     10,869.60

Local calls have no price, so they are due at their GPU cost
    atlas      llama, 100 h at 7.50                                               750.00
    borealis   llama, 10 h, and 40 h under its old name                           375.00
    cygnus     coder, 70 h at 1.875 = 131.25. On spot, 6 h at each rate = 12.00   143.25
    dorado     embed, 200 h at 0.625                                              125.00
    eridanus   rented, 20 h alone and half of 10 h. A job of 20 h from atlas      225.00
    fornax     rented, 20 h alone and half of those 10 h                          125.00
    idle       10,869.60 - 1,743.25                                             9,126.35

Cloud calls are 1.25 USD a million tokens in and 10 out. A dollar is 0.92, and from the 15th 0.95
    dorado     the 5th: 50 + 30 = 80 USD = 73.60. The 20th: 10 + 10 = 20 USD = 19.00        92.60
    fornax     the 20th: 154.32098625 + 76.54321 = 230.86419625 USD = 219.3209864...       219.32

fornax has 10% off its 344.32, which is 34.43. Overhead of 1,000.00 goes by what is then due, 2,020.74 in all. Rounded
down, the shares come to 999.97, so the three with the largest remainders (+) get a cent. atlas has a credit of 50.00.

                 calls     overhead                due
    atlas       750.00    371.1512     371.15   1,071.15
    borealis    375.00    185.5756 +   185.58     560.58
    cygnus      143.25     70.8899 +    70.89     214.14   research  1,845.87
    dorado      217.60    107.6833     107.68     325.28
    eridanus    225.00    111.3453 +   111.35     336.35
    fornax      309.89    153.3547     153.35     463.24   product   1,124.87

After closing, a call of atlas on llama turns up, 4 h = 30.00, and rented was really 2.60. eridanus's 45 h are then
234.00. fornax's 25 h are 130.00, and 10% off its 349.32 is 34.93. The calls now come to 2,064.24.

                 calls     overhead              correction
    atlas       780.00    377.8630     377.86    30.00 + 6.71 = 36.71
    borealis    375.00    181.6649 +   181.67                   -3.91
    cygnus      143.25     69.3960 +    69.40                   -1.49
    dorado      217.60    105.4141     105.41                   -2.27
    eridanus    234.00    113.3589 +   113.36     9.00 + 2.01 = 11.01
    fornax      314.39    152.3030     152.30     4.50 - 1.05 =  3.45
"""

import io
from datetime import datetime, timedelta
from decimal import Decimal

import openpyxl

from tests.support.books import call
from tests.support.statements import columns, exported, rows_of, total

MONTH = "--from 2026-11-01 --until 2026-12-01"
SET_UP = f"""
billing set --currency EUR --timezone Europe/Berlin
node owned --per-month 7200 --gpus 8 {MONTH}
node owned --model llama --gpus 6 {MONTH}
node owned --model coder --gpus 1.5 {MONTH}
node owned --model embed --gpus 0.5 {MONTH}
node rented --per-gpu-hour 2.50 --gpus 2 {MONTH}
node spot --per-gpu-hour 0.90 --gpus 1 --from 2026-11-10
node spot --per-gpu-hour 1.10 --from 2026-11-12 --until 2026-11-13
fx USD 0.92 --from 2026-11-01
fx USD 0.95 --from 2026-11-15
provider model openai gpt-5 --per-million-input 1.25 --per-million-output 10 --currency USD --from 2026-11-01
"""
MONTH_END = """
reassign --tenant aurora --to borealis --reason Renamed
reassign --tenant atlas --job eval --to eridanus --reason "Ran under the wrong key"
tenant atlas --cost-center research
tenant borealis --cost-center research
tenant cygnus --cost-center research
tenant dorado --cost-center product
tenant eridanus --cost-center product
tenant fornax --cost-center product
tenant fornax --markup -10 --from 2026-11-01
adjust --month 2026-11 --tenant atlas --amount -50 --reason "Outage on the 9th"
adjust --month 2026-11 --shared --amount 1000 --reason On-call
budget set --tenant dorado --limit 100 --per month
"""
DUE = {
    "atlas": "1071.15",
    "borealis": "560.58",
    "cygnus": "214.14",
    "dorado": "325.28",
    "eridanus": "336.35",
    "fornax": "463.24",
}
CORRECTIONS = {
    "atlas": "36.71",
    "borealis": "-3.91",
    "cygnus": "-1.49",
    "dorado": "-2.27",
    "eridanus": "11.01",
    "fornax": "3.45",
}


def local(tenant, node, model, day, hours, **fields):
    sent_at = datetime.fromisoformat("2026-11-01T00:00+01:00") + timedelta(days=day - 1)
    return call(
        tenant=tenant, node=node, model=model, sent_at=sent_at, ended_at=sent_at + timedelta(hours=hours), **fields
    )


def cloud(tenant, day, input_tokens, output_tokens):
    tokens = {"input_tokens": input_tokens, "output_tokens": output_tokens}
    return call(tenant=tenant, provider="openai", model="gpt-5", ended_at=f"2026-11-{day:02}T12:00:00Z", **tokens)


def november(cli):
    for line in SET_UP.strip().splitlines():
        cli(line)
    cli.books.store(
        local("atlas", "owned", "llama", 2, 100),
        local("aurora", "owned", "llama", 10, 40),
        local("borealis", "owned", "llama", 20, 10),
        local("cygnus", "owned", "coder", 3, 70),
        local("cygnus", "spot", "coder", 11.75, 12),
        local("dorado", "owned", "embed", 1, 200),
        local("atlas", "rented", "mistral", 2, 20, job="eval"),
        local("eridanus", "rented", "mistral", 10, 30),
        local("fornax", "rented", "mistral", 10 + 20 / 24, 30),
        cloud("dorado", 5, 40_000_000, 3_000_000),
        cloud("dorado", 20, 8_000_000, 1_000_000),
        cloud("fornax", 20, 123_456_789, 7_654_321),
    )
    for line in MONTH_END.strip().splitlines():
        cli(line)


def owed(cli, month, by):
    return {row[by]: row["amount_due"] for row in cli.rows(f"statement --month {month} --by {by}") if row[by]}


def billed_in_focus(books, month):
    rows = rows_of(books, month, "focus")
    return {name: str(total([row for row in rows if row["BillingAccountId"] == name], "BilledCost")) for name in DUE}


def test_a_month_that_was_worked_out_on_paper(cli):
    november(cli)
    assert owed(cli, "2026-11", "tenant") == DUE
    assert owed(cli, "2026-11", "cost_center") == {"product": "1124.87", "research": "1845.87"}
    assert "Allocated GPU cost: 10,869.60 EUR, of which 9,126.35 EUR is idle." in cli("close 2026-11")
    books = cli.books
    workbook = exported(books, "2026-11", "xlsx")

    books.store(local("atlas", "owned", "llama", 25, 4))
    cli("node rented --per-gpu-hour 2.60 --from 2026-11-01")
    assert owed(cli, "2026-11", "tenant") == billed_in_focus(books, "2026-11") == DUE
    assert owed(cli, "2026-12", "tenant") == billed_in_focus(books, "2026-12") == CORRECTIONS
    assert set(columns(rows_of(books, "2026-12"), "line", "corrects")) == {("correction", "2026-11")}
    assert exported(books, "2026-11", "xlsx") == workbook

    cli("close 2026-12")
    for month, amounts in (("2026-11", DUE), ("2026-12", CORRECTIONS)):
        query = f"SELECT tenant, sum(amount_due) FROM statements WHERE month = '{month}' AND tenant > '' GROUP BY ALL"
        assert dict(books.rows(query)) == {tenant: Decimal(amount) for tenant, amount in amounts.items()}
    bills = books.rows("SELECT node, sum(hours), sum(cost) FROM node_costs GROUP BY ALL ORDER BY ALL")
    assert bills == [("owned", 720, 7200), ("rented", 720, 3744), ("spot", 72, Decimal("69.60"))]

    book = openpyxl.load_workbook(io.BytesIO(workbook), data_only=True)
    sheets = {sheet.title: list(sheet.iter_rows(5, values_only=True)) for sheet in book}
    assert sheets["Summary"][5][:6] == ("fornax", 463.24, 219.32, 125, -34.43, 153.35)
    assert [row[:2] for row in sheets["Cost centres"]] == [
        ("product", 1124.87),
        ("research", 1845.87),
        ("Total", 2970.74),
    ]
    assert [(row[0], *row[3:]) for row in sheets["Nodes"][:4]] == [
        ("owned", 8, 720, 1.25, 7200),
        ("rented", 2, 720, 2.5, 3600),
        ("spot", 1, 48, 0.9, 43.2),
        ("spot", 1, 24, 1.1, 26.4),
    ]
    assert [(row[1], row[2], round(row[4], 6)) for row in sheets["Node split"] if row[0] == "rented"] == [
        ("eridanus", 90, 225),
        ("fornax", 50, 125),
        ("(idle)", 1300, 3250),
    ]
    assert [(row[0], *row[4:]) for row in sheets["Budgets"][:1]] == [("dorado", 100, 92.6, 0.926)]
    december = openpyxl.load_workbook(io.BytesIO(exported(books, "2026-12", "xlsx")))["Summary"]
    assert [december[cell].value for cell in ("A5", "B5", "H4", "H5")] == [
        "atlas",
        36.71,
        "Due the month before",
        1071.15,
    ]
