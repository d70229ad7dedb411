-- Calls each read command that storing a result needs, on a key that does not exist.
return each_key(function(key)
  clock()
  redis.call('GET', key)
  redis.call('PTTL', key)
  return ABSENT
end)
