-- Replaces each record that meets its condition. The parameters end with the expected owner,
-- the expected state, and 1 if the lease must have expired.
return each_key(function(key, value, parameters)
  local old = redis.call('GET', key)
  if not old then
    return ABSENT
  end
  local expected_owner, expected_state, expected_lapsed = struct.unpack('c16BB', parameters, 9)
  local state, owner, created, lease, expiry = struct.unpack(HEAD, old, 2)
  local now = now_of(key, expiry)
  local lapsed = state == RUNNING and lease < now
  if owner == expected_owner and state == expected_state and not expired(state, expiry, now) and (lapsed or expected_lapsed == 0) then
    return write(key, value, parameters, on_our_clock(created, now))
  end
  return found(old, now)
end)
