-- What the exports' queries share.
CREATE MACRO plus(a, b) AS if(a IS NULL AND b IS NULL, NULL, coalesce(a, 0) + coalesce(b, 0));
CREATE MACRO given(cell) AS if(cell IN ('--', 'None'), NULL, cell);
-- A row is dated by the middle of its span, so that a UTC day keeps its date in the billing zone.
CREATE MACRO middle(since, until) AS since + to_microseconds((epoch_us(until) - epoch_us(since)) // 2);
-- Some files give only each row's start. Whether rows are days, hours or minutes shows in the starts together.
CREATE MACRO span(since) AS CASE
    WHEN bool_and(since = date_trunc('day', since)) OVER () THEN INTERVAL 24 HOUR
    WHEN bool_and(since = date_trunc('hour', since)) OVER () THEN INTERVAL 1 HOUR
    ELSE INTERVAL 1 MINUTE
END;
-- Patching an empty object drops the members that are null.
CREATE MACRO members(object) AS nullif(CAST(json_merge_patch('{}', to_json(object)) AS VARCHAR), '{}');
