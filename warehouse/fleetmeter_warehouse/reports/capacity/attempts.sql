-- One row for each retry in the range, with what it and the attempt before it cost. It needs the `totals`.
WITH calls AS NOT MATERIALIZED (
    SELECT
        *,
        coalesce(attempt > 0, false) OR retry_of IS NOT NULL AS declared,
        coalesce(sent_at, ended_at) AS began_at
    FROM {measured}
    WHERE ended_at >= $since - $look_back AND ended_at < $until AND ($tenant IS NULL OR tenant = $tenant)
),
troubled AS (
    SELECT fingerprint FROM calls WHERE outcome <> 'ok' OR declared
),
candidates AS MATERIALIZED (
    SELECT
        node, model, tenant, locality, outcome, declared, began_at, ended_at, cost, streamed,
        input_tokens, cached_tokens, inferred_cached_tokens, duration_ms, prefill_ms,
        coalesce(fingerprint, retry_of, id) AS request,
        outcome NOT IN ('refused', 'queue_timeout')
            AND coalesce(status < 400 OR status IN (408, 499, 500, 502, 504), true)
            AND coalesce(duration_ms, input_tokens, status) IS NOT NULL AS served,
        greatest(concurrency, 1) AS sharers
    FROM calls
    WHERE declared OR fingerprint IN (FROM troubled) OR (fingerprint IS NULL AND outcome <> 'ok')
),
stacks AS (
    SELECT node, model, sum(cold_ms) / nullif(sum(cold_tokens), 0) AS cold_ms_per_token FROM totals GROUP BY ALL
),
paced AS (
    SELECT
        *,
        input_tokens * cold_ms_per_token AS cold_ms,
        -- An attempt that ended before its first token spent its time on the prompt, unless its reply was not streamed.
        coalesce(prefill_ms, CASE WHEN NOT streamed THEN least(duration_ms, cold_ms) ELSE duration_ms END) AS spent_ms
    FROM candidates LEFT JOIN stacks USING (node, model)
),
chained AS (
    SELECT
        *,
        lag({
            node: node, failed: outcome <> 'ok', served: served, ended_at: ended_at, cost: cost,
            duration_ms: duration_ms, spent_ms: spent_ms, sharers: sharers, is_local: locality = 'local'
        }) OVER attempts AS previous,
        max(CASE WHEN served THEN ended_at END) OVER (attempts ROWS BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING)
            >= began_at - $gap AS served_before
    FROM paced
    WINDOW attempts AS (PARTITION BY tenant, request ORDER BY began_at, ended_at)
),
linked AS (
    SELECT
        *,
        -- The same prompt sent while the last still runs is another sample. A hang-up takes a moment to be recorded.
        CASE
            WHEN previous.ended_at BETWEEN began_at - $gap AND began_at + INTERVAL 5 SECONDS THEN previous
        END AS earlier,
        -- After a refusal nothing is done again. An attempt that the ledger does not hold is taken to have been served.
        served AND (earlier IS NULL OR coalesce(served_before, false)) AS repeats_work,
        -- A server that reports no hits may still say 0.
        CASE WHEN cached_tokens > 0 OR inferred_cached_tokens IS NULL THEN cached_tokens END AS reported_hits,
        greatest(cold_ms, (earlier).spent_ms) AS unaided_ms
    FROM chained
    WHERE ended_at >= $since
),
retries AS (
    SELECT
        *,
        CASE
            WHEN NOT repeats_work THEN 0
            WHEN reported_hits IS NOT NULL THEN input_tokens - reported_hits
            WHEN locality = 'local' AND prefill_ms IS NOT NULL AND unaided_ms > 0
                THEN (input_tokens * least(prefill_ms / unaided_ms, 1))::BIGINT
        END AS reprocessed_tokens
    FROM linked
    WHERE declared OR earlier.failed
)
SELECT
    node, model, tenant, ended_at, served, cost, reprocessed_tokens,
    CASE WHEN reprocessed_tokens IS NOT NULL THEN input_tokens END AS prompt_tokens,
    repeats_work AND reported_hits IS NULL AND reprocessed_tokens IS NOT NULL AS estimated,
    -- Only a long prompt that returns to its node shows whether the cache works.
    CASE
        WHEN repeats_work AND input_tokens >= $long_prompt_tokens AND coalesce(earlier.node = node, true)
            THEN reprocessed_tokens < input_tokens * $reused_below
    END AS reused,
    CASE WHEN locality = 'local' THEN duration_ms / sharers / 1000 END AS node_seconds,
    -- Wasted are the earlier attempt's reply, and as much of its time on the prompt as the retry spent again.
    CASE
        WHEN earlier.is_local AND earlier.served THEN (
            least(earlier.spent_ms, coalesce(prefill_ms, earlier.spent_ms * reprocessed_tokens / nullif(input_tokens, 0)))
            + greatest(earlier.duration_ms - earlier.spent_ms, 0)
        ) / earlier.sharers
        WHEN locality = 'local' AND repeats_work THEN prefill_ms / sharers
    END / 1000 AS wasted_node_seconds,
    earlier.cost AS wasted_cost
FROM retries
