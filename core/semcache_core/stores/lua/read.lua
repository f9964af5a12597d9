-- KEYS: removals, flags, format, then the records. ARGV: a new ticket, the format.
-- Returns the ticket, the flags, the format and each record's body.
local ticket = redis.call('LINDEX', KEYS[1], 0)
if not ticket then
  -- A new or emptied server: tickets given out before must not be honoured.
  ticket = ARGV[1]
  redis.call('LPUSH', KEYS[1], ticket)
  redis.call('SETNX', KEYS[3], ARGV[2])
end
local found = {ticket, redis.call('SMEMBERS', KEYS[2]), redis.call('GET', KEYS[3])}
for i = 4, #KEYS do
  local body = redis.pcall('HGET', KEYS[i], 'body')
  found[i] = type(body) == 'string' and body
end
return found
