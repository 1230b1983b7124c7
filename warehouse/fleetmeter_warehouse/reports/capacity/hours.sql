-- The local calls that reached a server, by where they ran and by hour.
SELECT
    model, node, hardware, quantization,
    epoch_us(ended_at) // 3600000000 AS hour,
    count(*) AS calls,
    max(upstream) AS upstream,
    max(server_gpus) AS server_gpus,
    count_if(decode_tps > 0)::BIGINT AS speed_calls,
    coalesce(sum(uncached_tokens), 0)::DOUBLE AS prompt_tokens,
    coalesce(sum(output_tokens), 0)::DOUBLE AS output_tokens,
    min(epoch_us(coalesce(sent_at, ended_at))) AS first_us,
    max(epoch_us(ended_at)) AS last_us
FROM {measured}
WHERE locality = 'local' AND {in_range} AND ($model IS NULL OR model = $model)
    AND {served}
GROUP BY ALL
