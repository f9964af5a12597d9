-- KEYS: removals. ARGV: a new id, the tags ("-" matches nothing), how many removals to keep.
-- A removal is "microseconds id:tags", newest first. Returns it, as the new ticket.
-- Trimmed first: after a deletion, a script may write even to a full server.
redis.call('LTRIM', KEYS[1], 0, ARGV[3] - 2)
local now = redis.call('TIME')
local ticket = string.format('%d%06d %s:%s', now[1], now[2], ARGV[1], ARGV[2])
redis.call('LPUSH', KEYS[1], ticket)
return ticket
