-- Deletes each record that has expired, and replies with what it deleted.
return each_key(function(key)
  local value = redis.call('GET', key)
  if not value or not expired(string.byte(value, 2), struct.unpack('>i8', value, 35), clock()) then
    return ABSENT
  end
  redis.call('DEL', key)
  return found(value, clock())
end)
