-- Sends random lines of the file named after `--`, and prints the result as JSON.
-- A line is a path, or a path, a space and a body to post.
local requests = {}

function init(args)
  wrk.headers["Content-Type"] = "application/json"
  for line in io.lines(args[1]) do
    local path, body = line:match("(%S+) (.+)")
    requests[#requests + 1] = body and wrk.format("POST", path, nil, body) or wrk.format("GET", line)
  end
end

function request()
  return requests[math.random(#requests)]
end

function done(summary, latency)
  local errors = summary.errors
  io.write(string.format('{"rate": %f, "p99_ms": %f, "errors": %d}\n',
    summary.requests / summary.duration * 1e6, latency:percentile(99) / 1000,
    errors.connect + errors.read + errors.write + errors.status + errors.timeout))
end
