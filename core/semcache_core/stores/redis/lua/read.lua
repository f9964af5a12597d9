-- KEYS: removals, flags, format, then the records.
-- ARGV: a new id, the format, the latest ticket that the caller has seen.
-- Returns the ticket, whether removals were lost, the flags, the format and each record's body.
local ticket = redis.call('LINDEX', KEYS[1], 0)
local flags = redis.call('SMEMBERS', KEYS[2])
if not ticket or #flags == 0 then
  -- A new or emptied server. After a deletion, a script may write even to a full one.
  redis.call('SREM', KEYS[2], '')
  redis.call('SETNX', KEYS[3], ARGV[2])
end
if not ticket then
  local now = redis.call('TIME')
  ticket = string.format('%d%06d %s:-', now[1], now[2], ARGV[1])
  redis.call('LPUSH', KEYS[1], ticket)
end
if #flags == 0 then
  flags = {'set:' .. ARGV[1]}
  redis.call('SADD', KEYS[2], flags[1])
end

-- A log that reaches back past a ticket, yet lacks it, comes from a snapshot or a late replica.
local seen, rewound = ARGV[3], 0
if seen ~= '' and seen ~= ticket and not redis.call('LPOS', KEYS[1], seen) then
  local oldest = redis.call('LINDEX', KEYS[1], -1)
  local before, after = tonumber(oldest:match('%d+')), tonumber(seen:match('%d+'))
  rewound = before <= after and 1 or 0
end

local found = {ticket, rewound, flags, redis.call('GET', KEYS[3])}
for i = 4, #KEYS do
  local body = redis.pcall('HGET', KEYS[i], 'body')
  found[i + 1] = type(body) == 'string' and body
end
return found
