-- Writes each value by the rule of model.Record.Replaces.
return each_key(function(key, value, parameters)
  local old = redis.call('GET', key)
  if not old then
    return write(key, value, parameters)
  end
  local state, owner, created, _, expiry = struct.unpack(HEAD, old, 2)
  local now = now_of(key, expiry)
  if owner == string.sub(value, 3, 18) then
    if state < string.byte(value, 2) or expired(state, expiry, now) then
      return write(key, value, parameters, on_our_clock(created, now))
    end
  elseif state == RELEASED or expired(state, expiry, now) then
    return write(key, value, parameters)
  end
  return found(old, now)
end)
