-- The functions of every script. The layout of a value is described in codec.go.
--
-- ARGV[1] is a test's clock, or empty. ARGV[2] is 1 if WAIT follows the script. A script that
-- writes then has two arguments for each key: the value, and its parameters. Those start with
-- the 8-byte time from which the value's own times count.

local RUNNING, RELEASED = 1, 3
local HEAD = '>Bc16i8i8i8' -- state, owner, created, lease and expiry, after the version
local SAME_CLOCK = 20000 -- clocks that differ by fewer microseconds count as one
local MIN_QUEUED_TTL = 50 * 365 * 86400e6 -- half of queuedTTL in expiry.go

-- The reply for a key is always a string, because servers differ in how they return
-- a Lua number. It is ABSENT, WRITTEN, or the result of found.
local ABSENT, WRITTEN = '', 'w'

local function found(value, now)
  return struct.pack('>i8', now) .. value
end

local wrote = false

local test_clock = tonumber(ARGV[1])
local time = test_clock

-- Returns the time in Unix microseconds. It is read once for each script.
local function clock()
  if not time then
    local t = redis.call('TIME')
    time = t[1] * 1000000 + t[2]
  end
  return time
end

-- Reports whether an expiry is not a Unix time, such as model.Never.
local function endless(expiry)
  return expiry == -1 or expiry > 2 ^ 62
end

-- Returns the present on the clock that a record's times were written by. SET NX and
-- complete.lua use the client's clock, but the key's remaining life is always Redis's.
local function now_of(key, expiry)
  if endless(expiry) then
    return clock()
  end
  local left = redis.call('PTTL', key)
  return left >= 0 and expiry - left * 1000 or clock()
end

-- Implements model.Record.Expired.
local function expired(state, expiry, now)
  return state ~= RUNNING and not endless(expiry) and expiry < now
end

-- Moves a time from the clock of now_of to Redis's clock.
local function on_our_clock(t, now)
  local skew = now - clock()
  return math.abs(skew) < SAME_CLOCK and t or t - skew
end

-- Stores a value with its times moved to Redis's clock. created, if given, replaces its own.
local function write(key, value, parameters, created)
  local stamped = struct.unpack('>i8', parameters)
  local shift = clock() - stamped
  local own_created, lease, expiry = struct.unpack('>i8i8i8', value, 19)
  created, lease, wrote = created or own_created + shift, lease + shift, true
  if endless(expiry) then
    redis.call('SET', key, struct.pack('>c18i8i8', value, created, lease) .. string.sub(value, 35))
    return WRITTEN
  end
  local life = expiry - stamped
  value = struct.pack('>c18i8i8i8', value, created, lease, expiry + shift) .. string.sub(value, 43)
  if test_clock or string.byte(value, 2) == RUNNING and life < MIN_QUEUED_TTL then
    redis.call('SET', key, value)
  else
    redis.call('SET', key, value, 'PX', string.format('%d', math.max(math.ceil(life / 1000), 1)))
  end
  return WRITTEN
end

-- Sends the replicas a write that changes nothing. WAIT covers only what was written
-- up to its connection's last write, so without this it would not cover a record that
-- the script merely read. A full server still accepts these commands.
local function touch(key)
  local left = redis.call('PTTL', key)
  redis.call('PEXPIRE', key, left >= 0 and left or 60000)
  if left < 0 then
    redis.call('PERSIST', key)
  end
end

local function visit_keys(visit)
  local replies, read = {}, KEYS[1]
  for i, key in ipairs(KEYS) do
    local reply = visit(key, ARGV[2 * i + 1], ARGV[2 * i + 2])
    if reply ~= ABSENT then
      read = key
    end
    replies[i] = reply
  end
  if ARGV[2] == '1' and not wrote then
    touch(read)
  end
  return replies
end

-- Returns the replies of visit(key, value, parameters) for all of KEYS.
local function each_key(visit)
  local ok, result = pcall(visit_keys, visit)
  if ok then
    return result
  end
  -- Redis 6 puts the script's position before a code such as READONLY, and clients
  -- look for the code at the start.
  local text = type(result) == 'table' and result.err or result
  return redis.error_reply(string.match(text, '%-(%u%u%u+ .*)') or text)
end

