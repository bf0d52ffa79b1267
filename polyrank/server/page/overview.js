// The overview: the engine's figures now, and plots of the samples that `watchServer` takes each second.
const LONGEST_PAUSE_SECONDS = 10; // between samples that a line joins; a hidden tab takes hardly any
const CACHES = { KV: "kv", embeddings: "embeddings", tower: "tower", processor: "processor" };
const samples = []; // one that has only a `time` marks a gap

const mapValues = (object, change) => Object.fromEntries(Object.entries(object).map(([k, v]) => [k, change(v)]));

function sampleOf(metrics) {
  const total = (name, labels) => totalOf(metrics, name, labels);
  const highest = (name) => Math.max(...valuesOf(metrics, name));
  const counters = {
    generated: total("generated_tokens_total"),
    prompt: total("prompt_tokens_total"),
    steps: total("batch_adapters_count"),
    adapters: total("batch_adapters_sum"),
    started: total("first_token_seconds_count"),
    firstToken: total("first_token_seconds_sum"),
    failed: total("tenant_requests_total", { outcome: "failed" }),
    refused: total("refusals_total"),
  };
  for (const cache of Object.values(CACHES)) {
    counters[`${cache} hits`] = total("cache_hits_total", { cache });
    counters[`${cache} lookups`] = total("cache_lookups_total", { cache });
  }
  const gauges = {
    running: total("requests_running"),
    waiting: total("requests_waiting"),
    registered: highest("adapters_registered"),
    onHost: total("adapters_on_host"),
    onDevice: total("adapters_on_device"),
    adapterPool: highest("adapter_pool_usage_ratio"),
    kvPool: highest("kv_cache_usage_ratio"),
  };
  return { counters, gauges };
}

// Without `metrics`, the server did not answer.
function addSample(metrics) {
  const time = Date.now();
  if (time - samples.at(-1)?.time > 1000 * LONGEST_PAUSE_SECONDS) samples.push({ time });
  samples.push({ time, ...(metrics && sampleOf(metrics)) });
  samples.splice(0, samples.findIndex((sample) => time - sample.time <= 1000 * PLOT_SECONDS));
}

// A line is a function of a window of samples: its seconds, a counter's gain over it, and the gauges at its end.
const perSecond = (counter) => ({ gain, seconds }) => gain(counter) / seconds;
const ratio = (above, below) => ({ gain }) => gain(above) / gain(below);
const gauge = (name) => ({ gauges }) => gauges[name];

const PLOTS = [
  { title: "Tokens a second", lines: { generated: perSecond("generated"), prompt: perSecond("prompt") } },
  { title: "Requests", lines: { running: gauge("running"), waiting: gauge("waiting") } },
  { title: "Time to first token", format: duration, leastTop: 0.1, lines: { mean: ratio("firstToken", "started") } },
  {
    title: "Cache hit rates",
    format: percent,
    leastTop: 1,
    windowSamples: 30,
    lines: mapValues(CACHES, (cache) => ratio(`${cache} hits`, `${cache} lookups`)),
  },
  { title: "Distinct adapters in a step", lines: { mean: ratio("adapters", "steps") } },
  { title: "Errors a second", lines: { refused: perSecond("refused"), failed: perSecond("failed") } },
];

// A window never spans a gap, since a server that has restarted counts from zero.
function pointsOf(line, windowSamples) {
  let firstSinceGap = 0;
  return samples.map(({ time, counters, gauges }, index) => {
    if (!counters) {
      firstSinceGap = index + 1;
      return { time, value: NaN };
    }
    const before = samples[Math.max(firstSinceGap, index - windowSamples)];
    const gain = (name) => Math.max(0, counters[name] - before.counters[name]);
    return { time, value: line({ gain, gauges, seconds: (time - before.time) / 1000 }) };
  });
}

function drawOverview() {
  const gauges = samples.at(-1)?.gauges ?? {};
  $("figures").replaceChildren(
    figure("Engine", serverState),
    figure("Adapters registered", orDash(gauges.registered, number)),
    figure("On the host", orDash(gauges.onHost, number)),
    figure("On the device", orDash(gauges.onDevice, number)),
    figure("Adapter pool in use", orDash(gauges.adapterPool, percent)),
    figure("KV pool in use", orDash(gauges.kvPool, percent)),
  );
  $("plots").replaceChildren(...PLOTS.map(({ title, lines, format = number, leastTop = 2, windowSamples = 3 }) => {
    return plot(title, mapValues(lines, (line) => pointsOf(line, windowSamples)), format, leastTop);
  }));
}

const overviewView = { section: "overview", load: async () => null, draw: drawOverview };
