-- For each local model on each node, from the cells of its `past` and `present`: its `Cell`s, and over the range its
-- `Load` and its `Failures`.
WITH cells AS (
    SELECT *, false AS in_range FROM past
    UNION ALL
    SELECT * REPLACE (greatest(period_us, epoch_us($since)) AS period_us), true FROM present
),
current_cells AS (
    -- After a change of quantization, the earlier calls are those of another model.
    FROM cells
    QUALIFY quantization IS NULL OR quantization = arg_max(quantization, last_at) OVER (PARTITION BY node, model)
),
speeds AS (
    SELECT
        node, model,
        max(quantization) AS quantization,
        arg_max(hardware, last_at) AS hardware,
        arg_max(upstream, last_at) AS upstream,
        arg_max(server_gpus, last_at) AS server_gpus,
        max(last_at) AS last_at,
        list(COLUMNS({cell_columns})) FILTER (speed_calls > 0)
    FROM current_cells
    GROUP BY node, model
),
loads AS (
    SELECT
        node, model,
        max(last_wait_at) AS last_wait_at,
        coalesce(sum(COLUMNS('_calls$|^calls$')), 0)::BIGINT,
        coalesce(sum(COLUMNS('_ms$|^concurrency$')), 0)
    FROM (SELECT * EXCLUDE (speed_calls) FROM current_cells WHERE in_range)
    GROUP BY node, model
),
periods AS (
    SELECT
        node, model,
        sum(served_calls) AS served,
        sum(failed_calls) AS failed,
        flatten(list(last_failures)) AS last_failures,
        max(max(last_ok_at)) OVER (PARTITION BY node, model) AS answered_at,
        sum(served) OVER (PARTITION BY node, model ORDER BY period_us DESC) - served AS served_later
    FROM current_cells
    WHERE in_range
    GROUP BY node, model, period_us
),
failures AS (
    SELECT node, model, {
        'calls': sum(served)::BIGINT,
        'failed': sum(failed)::BIGINT,
        'in_a_row': sum(len([time FOR time IN last_failures IF coalesce(time > answered_at, true)]))::BIGINT
    } AS failures
    FROM periods
    WHERE served_later < $latest_calls
    GROUP BY node, model
)
FROM speeds JOIN loads USING (node, model) JOIN failures USING (node, model)
-- A misspelt name that the proxy refused is no model.
WHERE served_calls > 0
