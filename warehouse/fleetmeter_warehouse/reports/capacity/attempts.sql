-- From the `troubled` calls and the `paces`: each retry in the range, with what it and the attempt before it cost.
WITH paced AS MATERIALIZED (
    SELECT
        *,
        row_number() OVER () AS number,
        input_tokens * cold_ms_per_token AS cold_ms,
        -- An attempt that ended before its first token spent its time on the prompt, unless its reply was not streamed.
        coalesce(prefill_ms, CASE WHEN NOT streamed THEN least(duration_ms, cold_ms) ELSE duration_ms END) AS spent_ms,
        coalesce(prompt_part, least(spent_ms / nullif(duration_ms, 0), 1)) AS for_prompt
    FROM troubled LEFT JOIN paces USING (node, model)
),
chains AS (
    SELECT
        number,
        lag(number) OVER attempts AS earlier_number,
        lag(CASE WHEN served THEN ended_at END IGNORE NULLS) OVER attempts AS last_served_at
    FROM paced
    WHERE request IS NOT NULL
    WINDOW attempts AS (PARTITION BY request ORDER BY began_at, ended_at)
),
retries AS (
    SELECT
        retry.*,
        earlier,
        -- After a refusal nothing is done again. An attempt that the ledger does not hold is taken to have been served.
        retry.served AND (earlier.number IS NULL OR coalesce(last_served_at >= retry.began_at - $gap, false))
            AS repeats_work,
        greatest(retry.cold_ms, earlier.spent_ms) AS unaided_ms,
        CASE
            WHEN NOT repeats_work THEN 0
            WHEN retry.reported_hits IS NOT NULL THEN retry.input_tokens - retry.reported_hits
            WHEN retry.is_local AND retry.prefill_ms IS NOT NULL AND unaided_ms > 0
                THEN (retry.input_tokens * least(retry.prefill_ms / unaided_ms, 1))::BIGINT
        END AS reprocessed_tokens
    FROM paced AS retry
    LEFT JOIN chains USING (number)
    -- The same prompt sent while the last still runs is another sample. A hang-up takes a moment to be recorded.
    LEFT JOIN paced AS earlier ON earlier.number = earlier_number
        AND earlier.ended_at BETWEEN retry.began_at - $gap AND retry.began_at + INTERVAL 5 SECONDS
    WHERE retry.ended_at >= $since AND (retry.declared OR earlier.failed)
)
SELECT
    node, model, tenant, {others}ended_at, duration_ms, reprocessed_tokens,
    CASE WHEN NOT is_local THEN cost END AS remote_cost,
    CASE WHEN reprocessed_tokens IS NOT NULL THEN input_tokens END AS prompt_tokens,
    repeats_work AND reported_hits IS NULL AND reprocessed_tokens IS NOT NULL AS estimated,
    -- Only a long prompt that returns to its node shows whether the cache works.
    CASE
        WHEN repeats_work AND input_tokens >= $long_prompt_tokens AND coalesce(earlier.node = node, true)
            THEN reprocessed_tokens < input_tokens * $reused_below
    END AS reused,
    -- Wasted are the earlier attempt's reply, and as much of its work on the prompt as the retry did again.
    earlier.is_local AND earlier.served AS earlier_ran,
    least(coalesce(prefill_ms / nullif(earlier.spent_ms, 0), reprocessed_tokens / nullif(input_tokens, 0)), 1) AS redone,
    CASE
        WHEN earlier_ran THEN 1 - earlier.for_prompt * (1 - redone)
        WHEN is_local AND repeats_work AND prefill_ms IS NOT NULL THEN for_prompt
    END AS wasted_part,
    wasted_part * CASE WHEN earlier_ran THEN earlier.gpu_s ELSE gpu_s END AS wasted_gpu_seconds,
    wasted_part * CASE WHEN earlier_ran THEN earlier.gpu_cost ELSE gpu_cost END AS wasted_gpu_cost,
    earlier.cost AS wasted_cost
FROM retries
