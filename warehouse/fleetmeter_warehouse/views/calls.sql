-- seconds: From sent_at to ended_at, exactly. Waiting is not in it. Null if the call has no sent_at. A sum by retention has its calls' total
SELECT
    * EXCLUDE (cost, summed_microseconds),
    CAST(coalesce(summed_microseconds, epoch_us(ended_at) - epoch_us(sent_at)) AS DECIMAL(18, 0)) * 0.000001 AS seconds,
    cost
FROM {call}
