-- KEYS: removals, flags, the record.
-- ARGV: ticket or '', forbidding flags as JSON, tags, milliseconds to live, the body that the
-- record must still have or '', then fields and values.
for _, flag in ipairs(cjson.decode(ARGV[2])) do
  if redis.call('SISMEMBER', KEYS[2], flag) == 1 then return 0 end
end

if ARGV[5] ~= '' and redis.call('HGET', KEYS[3], 'body') ~= ARGV[5] then return 0 end

local newer = ARGV[1] == '' and 0 or redis.call('LPOS', KEYS[1], ARGV[1])
if not newer then return 0 end
if newer > 0 then
  for _, removal in ipairs(redis.call('LRANGE', KEYS[1], 0, newer - 1)) do
    local matches = true
    for tag in string.gmatch(string.match(removal, ':(.*)'), '[^,]+') do
      matches = matches and string.find(ARGV[3], tag, 1, true)
    end
    if matches then return 0 end
  end
end

-- A full server refuses only a script's first write, and never a deletion.
redis.call('SET', KEYS[3], '')
redis.call('DEL', KEYS[3])
redis.call('HSET', KEYS[3], 'tags', ARGV[3], unpack(ARGV, 6))
redis.call('PEXPIRE', KEYS[3], ARGV[4])
return 1
