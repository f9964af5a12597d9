-- All that is done to one shard. KEYS: its format, state, log and index, then the job's records.
-- ARGV: the job, its arguments as JSON, then any bytes.
--
-- The state is a hash of the flags and of
--   run      the id of the server process that last kept this shard
--   durable  1 if that server had every removal on its disk
--   epoch    how often records were set aside; those of an epoch before `floor` are not served
--   dropped  when a flag was last dropped
-- The log lists removals, newest first, as "microseconds tags". Its head is the token.
-- The index is one sorted set, in the order of its members. A record's id is "expiry:key", and its
-- members are "label:id" for each of its labels, and "*:id:labels". The labels are its tags,
-- "kind@epoch" and perhaps "pinned". A record is served only while the index lists it, so nothing
-- that an invalidation cannot find is ever served, whichever keys the server evicts.
local call, format, state, log, index = redis.call, KEYS[1], KEYS[2], KEYS[3], KEYS[4]
local job, given = ARGV[1], cjson.decode(ARGV[2])
local time = call('TIME')
local now = time[1] * 1000 + math.floor(time[2] / 1000)
local FORMAT, PAGE = '2', 200

local own, flags = {}, {}
local fields = call('HGETALL', state)
for i = 1, #fields, 2 do
  own[fields[i]] = fields[i + 1]
  flags[#flags + 1] = fields[i]:match('^flag:(.*)')
end
local info = redis.pcall('INFO', 'server') -- Redis Enterprise keeps it from scripts
local run = type(info) == 'string' and info:match('run_id:(%x+)')

local function digits(number) return string.format('%013d', number) end

-- A full server refuses only a script's first write, and never a deletion.
local function even_if_full() call('HDEL', state, '') end

local function add_to_log(tags)
  local token = string.format('%d%06d %s', time[1], time[2], tags)
  call('LPUSH', log, token)
  return token
end

local function log_reaches_back_to(token)
  local oldest = call('LINDEX', log, -1)
  return oldest and tonumber(oldest:match('%d+')) <= tonumber(token:match('%d+'))
end

local function members(prefix, after, limit)
  return call('ZRANGEBYLEX', index, '(' .. prefix .. after, '(' .. prefix .. '~', 'LIMIT', 0, limit)
end

local function size(prefix, after)
  return call('ZLEXCOUNT', index, '(' .. prefix .. after, '(' .. prefix .. '~')
end

local function id_in(member) return member:match(':(%d+:%x+)') end

local function labels_of(id)
  local member = members('*:' .. id .. ':', '', 1)[1]
  return member and member:sub(#id + 4)
end

local function unlist(id)
  local labels = labels_of(id)
  if not labels then return end
  for label in labels:gmatch('[^,]+') do call('ZREM', index, label .. ':' .. id) end
  call('ZREM', index, '*:' .. id .. ':' .. labels)
end

local function expire_index_with_its_records()
  local last = call('ZREVRANGEBYLEX', index, '(*:~', '(*:', 'LIMIT', 0, 1)[1]
  if members('pinned:', digits(now), 1)[1] then
    call('PERSIST', index)
  elseif last then
    call('PEXPIREAT', index, last:match('%d+'))
  end
end

-- A record's mark is its member "kind@epoch:id".
local function mark_of(record)
  local mark = redis.pcall('HGET', record, 'mark')
  return type(mark) == 'string' and id_in(mark) and mark
end

local function is_live(mark, floor)
  if not mark then return false end
  local epoch, expiry = mark:match('@(%d*):(%d+)')
  return tonumber(expiry) > now and (tonumber(epoch) or floor) >= floor and call('ZSCORE', index, mark)
end

local function entries(first, last)
  local count = 0
  for epoch = first, last do count = count + size('entry@' .. epoch .. ':', digits(now)) end
  return count
end

local floor = tonumber(own.floor)
local jobs = {}

-- Begins a new shard, or lets one go on under another server. Returns the entries set aside.
function jobs.admit()
  run = run or given.run
  local durable = given.durable and run == given.run
  local lost = given.lost and log_reaches_back_to(given.lost)
  if own.run == run and not lost then return 0 end
  even_if_full()
  call('SETNX', format, FORMAT)
  call('HSET', state, 'run', run, 'durable', durable and 1 or 0)
  if not own.run then
    call('UNLINK', index, log)
    call('HSET', state, 'epoch', 0, 'floor', 0, 'dropped', 0)
  elseif lost or not (durable and own.durable == '1') then
    call('UNLINK', log) -- which refuses the answers in flight
    call('HSET', state, 'epoch', own.epoch + 1, 'floor', own.epoch + 1)
    return entries(floor, own.epoch)
  end
  return 0
end

-- ARGV: the caller's last token or ''.
-- Returns whether that is lost, the token, `dropped`, the flags and the bodies.
function jobs.read()
  local token, seen = call('LINDEX', log, 0), ARGV[3]
  local lost = seen ~= '' and seen ~= token and not call('LPOS', log, seen) and log_reaches_back_to(seen)
  if not token then
    even_if_full()
    token = add_to_log('nothing')
  end
  local found = {lost and 1 or 0, token, own.dropped, flags}
  for i = 5, #KEYS do
    found[i] = is_live(mark_of(KEYS[i]), floor) and call('HGET', KEYS[i], 'body')
  end
  return found
end

-- Returns each record's labels and fields.
function jobs.fetch()
  local found = {}
  for i = 5, #KEYS do
    local mark = mark_of(KEYS[i])
    if is_live(mark, given.set_aside and 0 or floor) then
      found[#found + 1] = {id_in(mark), labels_of(id_in(mark)), call('HGETALL', KEYS[i])}
    end
  end
  return found
end

local function overtaken(token, tags)
  local newer, has = call('LPOS', log, token), {}
  if not newer or newer == 0 then return not newer end
  for _, tag in ipairs(tags) do has[tag] = true end
  for _, removal in ipairs(call('LRANGE', log, 0, newer - 1)) do
    local selected = true
    for tag in removal:match(' (.*)'):gmatch('[^,]+') do selected = selected and has[tag] end
    if selected then return true end
  end
end

-- KEYS: the record, and its key of format 1 if it is being moved from there.
-- ARGV: the body that it must still have or '', then its fields and values.
function jobs.write()
  local record, labels, old = KEYS[5], given.tags, mark_of(KEYS[5])
  for _, flag in ipairs(given.unless) do
    if own['flag:' .. flag] then return 0 end
  end
  if ARGV[3] ~= '' and not (is_live(old, floor) and call('HGET', record, 'body') == ARGV[3]) then
    return 0
  end
  if given.token and overtaken(given.token, labels) then return 0 end
  if KEYS[6] and call('DEL', KEYS[6]) == 0 then return 0 end

  -- A pinned note blocks a wrong match, so it is never refused for room, nor set aside.
  local block = given.pinned and given.kind == 'note'
  if not block then call('HSET', state, 'run', own.run) end -- a full server refuses here
  call('DEL', record)
  if old then unlist(id_in(old)) end
  -- An amended record never moves back in the index, where a removal under way has passed.
  local expiry = digits(math.max(now + given.life, ARGV[3] ~= '' and id_in(old):match('%d+') or 0))
  local id, kind = expiry .. ':' .. given.key, given.kind .. '@' .. (block and '' or own.epoch)
  unlist(id)
  labels[#labels + 1] = kind
  labels[#labels + 1] = given.pinned and 'pinned' or nil
  for _, label in ipairs(labels) do call('ZADD', index, 0, label .. ':' .. id) end
  call('ZADD', index, 0, '*:' .. id .. ':' .. table.concat(labels, ','))
  call('HSET', record, 'mark', kind .. ':' .. id, unpack(ARGV, 4))
  if given.pinned then
    -- The volatile policies evict only keys that expire. Fields can expire since Redis 7.4.
    local names = call('HKEYS', record)
    redis.pcall('HPEXPIREAT', record, expiry, 'FIELDS', #names, unpack(names))
  else
    call('PEXPIREAT', record, expiry)
  end
  expire_index_with_its_records()
  return 1
end

local function has_all(id, tags)
  for _, tag in ipairs(tags) do
    if not call('ZSCORE', index, tag .. ':' .. id) then return false end
  end
  return true
end

-- Takes searches, each of tags and of where it has got to. It reads only the rarest tag's members.
-- Returns a page of ids, and the searches that are left.
function jobs.find()
  local ids, left, room = {}, {}, PAGE
  for _, search in ipairs(given.searches) do
    if room > 0 then
      if not search.prefix then
        search.prefix, search.after = given.kind and given.kind .. '@' or '*:', ''
        for _, tag in ipairs(search.tags) do
          if size(tag .. ':', '') <= size(search.prefix, '') then search.prefix = tag .. ':' end
        end
      end
      for _, member in ipairs(members(search.prefix, search.after, room)) do
        if has_all(id_in(member), search.tags) then ids[#ids + 1] = id_in(member) end
        search.after, room = member:sub(#search.prefix + 1), room - 1
      end
    end
    if room == 0 then left[#left + 1] = search end
  end
  return {ids, #left > 0 and cjson.encode(left) or '[]'}
end

-- Logged before anything is deleted, so that no answer in flight can land behind the deletions.
function jobs.log()
  even_if_full()
  call('HSET', state, 'durable', given.durable and 1 or 0)
  for _, tags in ipairs(given.selections) do add_to_log(tags) end
  call('LTRIM', log, 0, given.remembered - 1)
end

-- Deletes those of the records that are selected or dead, and counts the entries. `ids` has each
-- one's id, by which the index may still list it after an eviction, or else its key.
function jobs.delete()
  even_if_full()
  local removed = 0
  for i = 5, #KEYS do
    local mark, id = mark_of(KEYS[i]), given.ids[i - 4]
    local kept = is_live(mark, 0) and id_in(mark)
    for _, tags in ipairs(given.selections) do kept = kept and not has_all(kept, tags) and kept end
    if not kept then
      if is_live(mark, floor) and mark:match('^entry') then removed = removed + 1 end
      call('DEL', KEYS[i])
      if mark then unlist(id_in(mark)) end
    end
    if id ~= kept then unlist(id) end
  end
  expire_index_with_its_records()
  return removed
end

-- Returns ids that have expired, and a sample of the others, whose records may have been evicted.
function jobs.suspects()
  local ids = call('ZRANGEBYLEX', index, '(*:', '(*:' .. digits(now), 'LIMIT', 0, PAGE)
  for _, member in ipairs(call('ZRANDMEMBER', index, given.sample)) do ids[#ids + 1] = member end
  for i, member in ipairs(ids) do ids[i] = id_in(member) end
  return ids
end

-- With `known`, it puts back flags that were lost, unless any has been dropped since that time.
function jobs.flag()
  local dropped, added = tonumber(own.dropped), 0
  if given.known and given.known < dropped then return 0 end
  even_if_full()
  for _, flag in ipairs(given.add) do added = added + call('HSET', state, 'flag:' .. flag, 1) end
  for _, flag in ipairs(given.drop or {}) do call('HDEL', state, 'flag:' .. flag) end
  dropped = given.now and math.max(given.now, dropped + 1) or given.known or dropped
  call('HSET', state, 'dropped', digits(dropped))
  return added
end

-- Returns the entries that are served, and those set aside.
function jobs.count()
  return {entries(floor, own.epoch), entries(0, floor - 1)}
end

function jobs.restore()
  even_if_full()
  call('HSET', state, 'floor', 0)
  return entries(0, floor - 1)
end

-- KEYS: the counts of one period.
function jobs.add_counts()
  for name, amount in pairs(given.amounts) do call('HINCRBYFLOAT', KEYS[5], name, amount) end
  if given.life then call('PEXPIRE', KEYS[5], given.life) end
end

-- KEYS: the claim. Returns who holds it.
function jobs.claim()
  local holder = call('GET', KEYS[5])
  if holder and holder ~= given.holder then return holder end
  if given.life == 0 then
    call('DEL', KEYS[5])
  else
    call('SET', KEYS[5], given.holder, 'PX', given.life)
  end
  return given.holder
end

local found = call('GET', format)
if found and found ~= FORMAT then return redis.error_reply('FORMAT ' .. found) end
if job ~= 'admit' and (not own.run or (run and run ~= own.run)) then
  return redis.error_reply('UNADMITTED shard')
end
return jobs[job]()
