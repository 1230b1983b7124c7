-- A line item is a model and a kind of token, as in `gpt-5-2025-08-07, cached input`, or else a tool.
SELECT
    line,
    'openai' AS provider,
    coalesce(nullif(regexp_extract(line_item, '([^\pZ|,]+),\pZ', 1), ''), {no_model}) AS model,
    coalesce(project_name, project_id) AS tenant,
    user_id AS user,
    members({provider_key: api_key_id}) AS tags,
    start_time AS summed_since,
    middle(start_time, end_time) AS ended_at,
    0 AS summed_calls,
    amount_value AS reported_cost,
    nullif(upper(amount_currency), 'USD') AS reported_currency
FROM cells
WHERE amount_value <> 0
