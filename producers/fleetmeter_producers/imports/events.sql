-- The calls as NDJSON.
SELECT line, concat({events}) AS events
FROM (FROM calls ANTI JOIN left_out USING (line) ORDER BY ended_at, line)
