-- In each of the `windows`: how many calls a server had been sent at once, and how many it worked on at once.
WITH calls AS (
    SELECT
        node, model, concurrency,
        epoch_us(sent_at) / 1000 - coalesce(server_queued_ms, 0) AS sent_ms,
        sent_ms + server_wait_ms AS began_ms,
        prefill_ms + reply_ms AS work_ms
    FROM {measured} JOIN windows USING (node, model)
    WHERE locality = 'local' AND ended_at BETWEEN windows.since AND windows.until AND began_ms + work_ms IS NOT NULL
),
changes AS (
    -- A call that takes over another's slot must not seem to overlap it, so each is cut a little short.
    SELECT node, model, concurrency, unnest([
        {'at_ms': sent_ms, 'sent': 1, 'running': 0},
        {'at_ms': began_ms + 0.02 * work_ms, 'sent': 0, 'running': 1},
        {'at_ms': began_ms + 0.98 * work_ms, 'sent': -1, 'running': -1}
    ], recursive := true)
    FROM calls
),
counts AS (
    SELECT *, sum(sent) OVER so_far AS sent_now, sum(running) OVER so_far AS running_now
    FROM changes
    WINDOW so_far AS (PARTITION BY node, model ORDER BY at_ms)
)
-- Nearly the highest, so that a few calls with wrong times do not decide it.
SELECT
    node, model,
    least(quantile_disc(sent_now, 0.95) FILTER (sent = 1), ceil(max(concurrency)))::INTEGER AS sent,
    greatest(quantile_disc(running_now, 0.95) FILTER (running = 1), 1)::INTEGER AS running
FROM counts
GROUP BY node, model
