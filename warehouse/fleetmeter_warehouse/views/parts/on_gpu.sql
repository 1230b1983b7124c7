locality = 'local' AND {served} AND sent_at < ended_at
