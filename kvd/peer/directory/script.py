"""What the directory holds, and the script that keeps it in the server.

A hint says that a node holds a block. A Redis key for each would cost ten times the hint itself,
so hints share buckets: strings of 18-byte records, oldest first. Each record has its own deadline,
by the server's clock, since Redis 7.0 expires only whole keys.

Keys are dealt to partitions, each in one slot of a cluster. A partition has its own roster of the
nodes that are alive, so one call finds hints, drops those of dead nodes and gives addresses.

Any change to these formats, or to `names_of`, needs a new `PREFIX`.
"""

import hashlib

import numpy as np

from kvd.geometry.model import Space

PREFIX = b"kvd:1:"
BUCKET_BITS = 23  # about 30 hints a bucket with 250 million blocks
NODE_BYTES = 6
WHOLE = 0  # the part of a node that has all of the block

# `mark` tells a block from the others in its bucket. `part` is the same on nodes that hold the same
# regions of it. `row` is where the node keeps it, so that the withdrawal of an evicted block
# spares the hint of the same block put again.
CHANGE = np.dtype([("mark", "<u4"), ("part", "<u2"), ("row", "<u2"), ("add", "u1")])
# `key` counts the keys of the call, and `holder` the addresses in the reply.
FOUND = np.dtype([("key", "<u2"), ("holder", "<u2"), ("part", "<u2")])


def names_of(space: Space, keys: np.ndarray) -> np.ndarray:
    """A one-way 64-bit name for each packed key: the top bits are its bucket, the low its mark."""
    data, width = keys.astype("<u8").tobytes(), 8 * keys.shape[1]
    digests = [
        hashlib.blake2s(space.identity + data[i : i + width], digest_size=8).digest()
        for i in range(0, len(data), width)
    ]
    return np.frombuffer(b"".join(digests), "<u8") | np.uint64(1)  # 0 stands for no name


SCRIPT = b"""
-- A record: mark (4 bytes), node (6), part (2), row (2), deadline (4).
-- A roster's entry: deadline (4), the node's last call (6), the call it dates from (6), address.
-- KEYS: the roster, then a bucket for each change or mark.
local SIZE, MOST_ALIKE, MOST = 18, 8, 128
local sub, find, pack, read = string.sub, string.find, struct.pack, struct.unpack
local roster, now = KEYS[1], tonumber(redis.call('TIME')[1])

local function well_formed(bucket)
  return type(bucket) == 'string' and #bucket % SIZE == 0
end

local function next_record(bucket, mark, from)
  local at = find(bucket, mark, from, true)
  while at and at % SIZE ~= 1 do at = find(bucket, mark, at + 1, true) end
  return at
end

local function alive(entry, time)
  return #entry > 16 and read('<I4', entry) >= time
end

local function locate(marks)
  local found, addresses, numbers = {}, {}, {}
  for first = 2, #KEYS, 1024 do
    local buckets = redis.call('MGET', unpack(KEYS, first, math.min(first + 1023, #KEYS)))
    for i, bucket in ipairs(buckets) do
      local key = first + i - 3
      local mark = well_formed(bucket) and sub(marks, 4 * key + 1, 4 * key + 4)
      local at = mark and next_record(bucket, mark, 1)
      while at do
        local node, part, _, deadline = read('<c6I2I2I4', bucket, at + 4)
        if numbers[node] == nil then
          local entry = redis.call('HGET', roster, node)
          numbers[node] = entry and alive(entry, now) and #addresses
          if numbers[node] then addresses[#addresses + 1] = sub(entry, 17) end
        end
        if numbers[node] and deadline >= now then
          found[#found + 1] = pack('<I2I2I2', key, numbers[node], part)
        end
        at = next_record(bucket, mark, at + SIZE)
      end
    end
  end
  return {table.concat(found), unpack(addresses)}
end

-- Returns the call since which the partition has all that the node sent.
local function check_in(node, address, lease, ttl, call, answered)
  local entry, since = redis.call('HGET', roster, node), call
  if entry and #entry > 16 then
    local _, last, first = read('<I4I6I6', entry)
    if last >= answered then since = first end
    call = math.max(call, last)
  else
    -- Whoever joins clears away some of the long dead. A node that only paused keeps its entry.
    local others = redis.call('HRANDFIELD', roster, 16, 'WITHVALUES')
    for i = 2, #others, 2 do
      if not alive(others[i], now - ttl) then redis.call('HDEL', roster, others[i - 1]) end
    end
  end
  redis.call('HSET', roster, node, pack('<I4I6I6', now + lease, call, since) .. address)
  redis.call('EXPIRE', roster, ttl)
  return since
end

-- Every node has the shared prompts, so only the latest few holders of each part stay listed.
local function change(key, mark, node, place, add, ttl)
  local bucket = redis.pcall('GET', key)
  if not well_formed(bucket) then bucket = '' end
  local start = 1
  while start < #bucket and read('<I4', bucket, start + 14) < now do start = start + SIZE end
  local at = next_record(bucket, mark, start)
  local first, first_alike, count, alike, gone = at, nil, 0, 0, nil
  while at and not gone do
    if sub(bucket, at + 4, at + 9) == node then
      if not add and sub(bucket, at + 12, at + 13) ~= sub(place, 3) then return end
      gone = at
    elseif sub(bucket, at + 10, at + 11) == sub(place, 1, 2) then
      first_alike, alike = first_alike or at, alike + 1
    end
    count, at = count + 1, next_record(bucket, mark, at + SIZE)
  end
  if not (add or gone) then return end
  gone = gone or (alike >= MOST_ALIKE and first_alike) or (count >= MOST and first)
  bucket = gone and sub(bucket, start, gone - 1) .. sub(bucket, gone + SIZE) or sub(bucket, start)
  if add then
    redis.call('SET', key, bucket .. mark .. node .. place .. pack('<I4', now + ttl), 'EX', ttl)
  elseif bucket == '' then
    redis.call('DEL', key)
  else
    redis.call('SET', key, bucket, 'KEEPTTL')
  end
end

if ARGV[1] == 'locate' then return locate(ARGV[2]) end
if ARGV[1] == 'leave' then return redis.call('HDEL', roster, ARGV[2]) end
local changes, node, address, lease, ttl, call, answered = unpack(ARGV, 2)
local since = check_in(node, address, lease, ttl, tonumber(call), tonumber(answered))
for i = 2, #KEYS do
  local mark, place, add = read('<c4c4B', changes, 9 * i - 17)
  change(KEYS[i], mark, node, place, add == 1, ttl)
end
return since
"""
