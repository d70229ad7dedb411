-- Reads each record that passes the filter, without its result, which may be large.
--
-- ARGV[3] is 1 to select only running records. The arguments after it, if there are any,
-- are the prefix and the names of a repository.ScopeSet.
local only_running, prefix, names = ARGV[3] == '1', ARGV[4], {}
for i = 5, #ARGV do
  names[ARGV[i]] = true
end

local HEAD_SIZE = 55

local function matches_scope(value)
  local scope = struct.unpack('>Hc0', value, HEAD_SIZE + 3 + struct.unpack('>H', value, HEAD_SIZE + 1))
  return string.sub(scope, 1, #prefix) == prefix and names[string.match(scope, '^[^\31]*', #prefix + 1)]
end

-- The offsets are strings, because converting a Lua number costs as much as the command.
return each_key(function(key)
  if only_running and redis.call('GETRANGE', key, '1', '1') ~= '\1' then
    return ABSENT
  end
  local value = redis.call('GETRANGE', key, '0', '191')
  if value == '' then
    return ABSENT
  end
  local size = HEAD_SIZE + struct.unpack('>I4', value, 52)
  if #value < size then
    value = redis.call('GETRANGE', key, '0', size - 1)
  end
  if prefix and not matches_scope(value) then
    return ABSENT
  end
  return found(string.sub(value, 1, size), now_of(key, (struct.unpack('>i8', value, 35))))
end)
