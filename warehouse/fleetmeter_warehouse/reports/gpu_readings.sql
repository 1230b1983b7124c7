-- `Readings` by node and, given a zone, by day. `heads` says on which other nodes a node's calls are recorded.
WITH cut AS (
    SELECT
        node, source = 'dcgm' AS from_dcgm, utilization,
        coalesce(energy_joules * 1e6 / nullif(epoch_us(ended_at) - epoch_us(started_at), 0), power_watts) AS watts,
        -- Two proxies on one machine both sample its cards, so a sample counts only from where the earlier ones end.
        greatest(epoch_us(started_at), $since_us::BIGINT, max(epoch_us(ended_at)) OVER earlier) AS from_us,
        least(epoch_us(ended_at), $until_us::BIGINT) AS to_us
    FROM {samples}
    WINDOW earlier AS (
        PARTITION BY hash(node, gpu) ORDER BY started_at, ended_at ROWS BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING
    )
),
stretches AS MATERIALIZED (
    -- A node's cards are read together, so they share their times.
    SELECT
        node,
        -- Only while the node had a cost, which is the time whose tokens they are set against.
        greatest(from_us, epoch_us(valid_from)) AS start_us,
        least(to_us, epoch_us(valid_until)) AS end_us,
        (end_us - start_us) / 1e6 AS seconds,
        bool_or(from_dcgm) AS from_dcgm,
        sum(watts) AS watts,
        count(utilization) AS gpus,
        sum(utilization) AS utilization,
        list(CASE WHEN utilization >= $working_min THEN utilization ELSE 0 END) AS working
    FROM cut JOIN {node_cost_periods} USING (node)
    WHERE start_us < end_us
    GROUP BY node, start_us, end_us
),
nodes AS (
    SELECT node, CASE WHEN bool_or(from_dcgm) THEN $dcgm_lag_us ELSE $lag_us END AS lag_us FROM stretches GROUP BY node
),
spans AS (
    SELECT metered.node, epoch_us(sent_at) AS start_us, epoch_us(ended_at) + lag_us AS end_us
    FROM {calls} AS calls
    JOIN (
        SELECT node, node AS head, lag_us FROM nodes UNION SELECT node, head, lag_us FROM heads JOIN nodes USING (node)
    ) AS metered ON calls.node = metered.head
    WHERE {on_gpu}
),
gaps AS MATERIALIZED (
    -- Each time that a node had no call, up to its next one. The last has no next.
    SELECT
        node,
        coalesce(max(end_us) OVER (
            PARTITION BY node ORDER BY start_us ROWS BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING
        ), 0) AS from_us,
        start_us - from_us AS length_us
    FROM (FROM spans UNION ALL SELECT node, 1::BIGINT << 60, NULL FROM nodes)
    QUALIFY length_us > 0
),
quiet AS MATERIALIZED (
    SELECT *, (sum(length_us) OVER (PARTITION BY node ORDER BY from_us) - length_us)::BIGINT AS before_us FROM gaps
),
joined AS (
    SELECT
        stretches.*,
        seconds - (
            at_end.before_us + least(end_us - at_end.from_us, at_end.length_us)
            - at_start.before_us - least(start_us - at_start.from_us, at_start.length_us)
        ) / 1e6 AS metered_s
    FROM stretches
    ASOF JOIN quiet AS at_start ON stretches.node = at_start.node AND start_us >= at_start.from_us
    ASOF JOIN quiet AS at_end ON stretches.node = at_end.node AND end_us >= at_end.from_us
)
SELECT
    timezone($zone::VARCHAR, to_timestamp((start_us + end_us) / 2e6))::DATE AS day,
    node,
    {
        'kwh': sum(watts * seconds) / 3.6e6,
        'utilization': sum(utilization * seconds) / nullif(sum(gpus * seconds), 0),
        'sampled_gpu_seconds': sum(gpus * seconds),
        -- It takes each call's times, which a day that retention has summed up no longer has.
        'unmetered_gpu_seconds': if(bool_or(list_contains($summed_days::DATE[], make_timestamp(start_us)::DATE)), NULL,
            sum(if(gpus > 0, list_sum([greatest(share * seconds - metered_s, 0) FOR share IN working]), NULL))
        )
    } AS readings
FROM joined
GROUP BY day, node
