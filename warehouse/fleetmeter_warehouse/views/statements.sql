-- One row for each line of a closed month's statement. An open month has none yet: `fleetmeter export` draws it up.
-- month: The statement's month
-- line: usage, idle, adjustment, overhead or correction
-- corrects: The earlier month that a correction is for
-- tenant: Who owes it. Null for idle time
-- cost_center: The tenant's cost centre at the time
-- provider: The model's provider
-- model: The model. Null for idle time and adjustments
-- basis: What the line is due by: price, gpu_cost, adjustment or overhead
-- markup_percent: The tenant's markup, or if negative its discount
-- reason: Why an adjustment was made
-- calls: The calls that ended in the month
-- input_tokens: Their prompt tokens, cached ones included
-- output_tokens: Their reply tokens, reasoning included
-- charges: The calls at their prices
-- allocated_gpu_cost: The line's part of the hardware bill, with idle time treated as its month's rule says
-- amount_due: What the tenant owes for the line
-- currency: The statement's currency
WITH closings AS (
    SELECT unnest(from_json(
        body, '{ "month": "VARCHAR", "currency": "VARCHAR", "idle": "VARCHAR", "places": "INTEGER", "lines": [["JSON"]] }'
    ))
    FROM {control}
    WHERE type = 'closing'
),
-- A stored line is an array, and so are its parts, in the order of the fields of Line, Payer, Figures and Terms.
lines AS (
    SELECT
        month,
        currency,
        CAST(pow(0.1, coalesce(places, 2)) AS DECIMAL(5, 4)) AS cent,
        parts[1] ->> '$' AS of_month,
        CAST(parts[2] AS VARCHAR[]) AS payer,
        CAST(parts[3] AS VARCHAR[]) AS figures,
        CAST(parts[5] AS VARCHAR[]) AS terms
    FROM (SELECT *, unnest(lines) AS parts FROM closings)
),
amounts AS (
    SELECT
        *,
        coalesce(terms[1], 'price') AS basis,
        CAST(figures[15] AS DECIMAL(34, 0)) AS charges_cents,
        CASE WHEN shared AND payer[1] IS NULL THEN 0 ELSE CAST(figures[16] AS DECIMAL(33, 0)) END
            + CASE WHEN shared THEN CAST(figures[17] AS DECIMAL(33, 0)) ELSE 0 END AS gpu_cents,
        coalesce(CAST(figures[CASE WHEN shared THEN 19 ELSE 18 END] AS DECIMAL(33, 0)), 0) AS added_cents
    FROM lines JOIN (SELECT month AS of_month, coalesce(idle = 'share', false) AS shared FROM closings) USING (of_month)
)
SELECT
    month,
    CASE
        WHEN of_month <> month THEN 'correction'
        WHEN terms[4] IS NOT NULL THEN basis
        WHEN payer[1] IS NULL THEN 'idle'
        ELSE 'usage'
    END AS line,
    nullif(of_month, month) AS corrects,
    payer[1] AS tenant,
    terms[2] AS cost_center,
    payer[2] AS provider,
    payer[3] AS model,
    basis,
    CAST(coalesce(terms[3], '0') AS DECIMAL(9, 4)) AS markup_percent,
    terms[5] AS reason,
    CAST(figures[1] AS BIGINT) AS calls,
    CAST(figures[4] AS BIGINT) AS input_tokens,
    CAST(figures[7] AS BIGINT) AS output_tokens,
    charges_cents * cent AS charges,
    gpu_cents * cent AS allocated_gpu_cost,
    (CASE basis WHEN 'price' THEN charges_cents WHEN 'gpu_cost' THEN gpu_cents ELSE 0 END + added_cents) * cent
        AS amount_due,
    currency
FROM amounts
