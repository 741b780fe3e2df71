-- Has one thread of wrk post request.json, and prints its figures and each step's answer as JSON.

wrk.method = "POST"
wrk.body = io.open("request.json"):read("*a")

answers, failed, mixed = {}, 0, 0
local only_thread

function setup(thread)
  only_thread = thread
end

function response(status, _, body)
  if status ~= 200 then
    failed = failed + 1
    return
  end
  local step = body:match('"model_version":"(%d+)"')
  answers[step] = answers[step] or body
  if answers[step] ~= body then mixed = mixed + 1 end
end

function done(summary, latency)
  local all, errors = {}, summary.errors
  for _, body in pairs(only_thread:get("answers")) do table.insert(all, body) end
  print(string.format(
    '{"requests_per_s":%.0f,"p50_ms":%.2f,"p99_ms":%.2f,"failed":%d,"mixed":%d,"answers":[%s]}',
    summary.requests / summary.duration * 1e6, latency:percentile(50) / 1e3,
    latency:percentile(99) / 1e3,
    only_thread:get("failed") + errors.connect + errors.read + errors.write + errors.timeout,
    only_thread:get("mixed"), table.concat(all, ",")))
end
