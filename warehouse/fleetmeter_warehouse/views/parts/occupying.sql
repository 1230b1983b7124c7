locality = 'local' AND outcome NOT IN ('refused', 'queue_timeout') AND sent_at < ended_at
