-- The start of the script of Put, which stores results. It comes before record.lua, because
-- defining that file's functions takes longer than this loop, and write copies a value twice.
--
-- A value is stored as it is if its key holds a running record with the same owner and creation
-- time. Both were then stamped by one clock. After any other case, or an error, put.lua decides.
do
  local replies = {}
  for i = 1, #KEYS do
    local value, ttl = ARGV[2 * i + 1], string.sub(ARGV[2 * i + 2], 9)
    local old = ttl ~= '' and redis.pcall('GET', KEYS[i])
    if type(old) ~= 'string' or string.byte(old, 2) ~= 1 or string.sub(old, 3, 26) ~= string.sub(value, 3, 26) then
      break
    end
    local reply = ttl == '-1' and redis.pcall('SET', KEYS[i], value) or redis.pcall('SET', KEYS[i], value, 'PX', ttl)
    if reply.err then
      break
    end
    replies[i] = 'w'
  end
  if #replies == #KEYS then
    return replies
  end
end

