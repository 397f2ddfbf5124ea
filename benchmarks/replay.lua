-- For wrk: sends the whole requests in the files that are its arguments, in turn, and ends with a line of JSON.
local requests, sent = {}, 0

function init(files)
  for number, name in ipairs(files) do
    local file = io.open(name, "rb")
    requests[number] = file:read("*a")
    file:close()  -- wrk cannot watch a socket whose descriptor is much above its count of connections.
  end
end

function request()
  sent = sent + 1
  return requests[sent % #requests + 1]
end

function done(summary, latency)
  local failed = summary.errors
  print(string.format('{"rate": %f, "p50": %f, "p99": %f, "errors": %d}',
    summary.requests / summary.duration * 1e6, latency:percentile(50) / 1e3, latency:percentile(99) / 1e3,
    failed.connect + failed.read + failed.write + failed.status + failed.timeout))
end
