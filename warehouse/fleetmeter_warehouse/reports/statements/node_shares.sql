-- Each node's idle time goes to those who used it, by their GPU time, in whole units. The largest remainders round up.
-- The row of idle time itself has no tenant, and keeps what there is nobody to give to.
WITH used AS (
    SELECT
        {day} AS day, node, tenant, provider, model, {labels}stretch_us, head,
        sum(gpu_microseconds::HUGEINT) AS microseconds, sum(picos::HUGEINT) AS picos, sum(tokens::HUGEINT) AS tokens
    FROM node_days
    GROUP BY ALL
),
nodes AS (
    SELECT
        day,
        node,
        sum(microseconds) AS node_us,
        sum(microseconds) FILTER (tenant IS NULL) AS idle_us,
        sum(picos) FILTER (tenant IS NULL) AS idle_cost,
        greatest(node_us - idle_us, 1) AS whole,
        -- Dividing first keeps the products below within 128 bits.
        idle_us // whole AS us_each, idle_us % whole AS us_over,
        idle_cost // whole AS picos_each, idle_cost % whole AS picos_over
    FROM used
    GROUP BY day, node
),
floors AS (
    SELECT
        used.*,
        node_us, idle_us, idle_cost,
        CASE WHEN tenant IS NOT NULL THEN microseconds WHEN node_us = idle_us THEN 1 ELSE 0 END AS weight,
        us_each * weight + us_over * weight // whole AS us_floor, us_over * weight % whole AS us_rest,
        picos_each * weight + picos_over * weight // whole AS picos_floor, picos_over * weight % whole AS picos_rest
    FROM used JOIN nodes ON used.node = nodes.node AND used.day IS NOT DISTINCT FROM nodes.day
)
SELECT
    day, node, tenant, provider, model, {label_names}stretch_us, head, microseconds, picos, tokens, node_us,
    us_floor + CAST(
        row_number() OVER (of_node ORDER BY us_rest DESC, tenant, provider, model, {label_names}stretch_us, head)
        <= idle_us - sum(us_floor) OVER of_node AS INTEGER
    ) AS idle_microseconds,
    picos_floor + CAST(
        row_number() OVER (of_node ORDER BY picos_rest DESC, tenant, provider, model, {label_names}stretch_us, head)
        <= idle_cost - sum(picos_floor) OVER of_node AS INTEGER
    ) AS idle_picos
FROM floors
WINDOW of_node AS (PARTITION BY day, node)
