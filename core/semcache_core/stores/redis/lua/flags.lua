-- KEYS: flags. ARGV: the flags to add and those to drop, as JSON.
-- After a deletion, a script may write even to a full server.
redis.call('SREM', KEYS[1], '', unpack(cjson.decode(ARGV[2])))
for _, flag in ipairs(cjson.decode(ARGV[1])) do redis.call('SADD', KEYS[1], flag) end
