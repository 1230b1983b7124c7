-- One row for each 429 or 5xx from a server.
SELECT * FROM {throttle}
