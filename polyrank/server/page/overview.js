const POINTS = 120; // of a second each
const HIT_SECONDS = 30; // that a hit rate looks back
const samples = [];

const hitRate = (cache) => (gain) => {
  const hits = ["own", "cross_tenant"].map((source) => gain(`cache_hits_total{cache="${cache}",source="${source}"}`));
  return (hits[0] + hits[1]) / gain(`cache_lookups_total{cache="${cache}"}`);
};
const PLOTS = [
  { title: "Tokens a second", back: 3, show: number, lines: {
    generated: (gain, seconds) => gain("generated_tokens_total") / seconds,
    prompt: (gain, seconds) => gain("prompt_tokens_total") / seconds,
  } },
  { title: "Cache hit rates", back: HIT_SECONDS, show: percent, top: 1, lines: {
    KV: hitRate("kv"), embeddings: hitRate("embeddings"), tower: hitRate("tower"), processor: hitRate("processor"),
  } },
  { title: "Requests", back: 1, show: number, lines: {
    running: (gain, seconds, now) => now.requests_running,
    waiting: (gain, seconds, now) => now.requests_waiting,
  } },
  { title: "Distinct adapters in a step", back: 3, show: number, lines: {
    mean: (gain) => gain("batch_adapters_sum") / gain("batch_adapters_count"),
  } },
];
const FIGURES = {
  "Adapters registered": (now) => number(now.adapters_registered),
  "On the host": (now) => number(now.adapters_on_host),
  "On the device": (now) => number(now.adapters_on_device),
  "Adapter pool in use": (now) => percent(now.adapter_pool_usage_ratio),
  "KV pool in use": (now) => percent(now.kv_cache_usage_ratio),
  Engine: (now) => (now.healthy ? "healthy" : "stopped"),
};

function overReplicas(name, values) {
  if (name === "healthy") return Math.min(...values);
  return /_ratio$|_registered$/.test(name) ? Math.max(...values) : values.reduce((sum, value) => sum + value);
}

async function sampleMetrics() {
  const text = (await (await call("metrics")).text()).replace(/\{replica="[^"]*"\}|,replica="[^"]*"/g, "");
  const series = {};
  for (const [, name, value] of text.matchAll(/^polyrank_(\w+(?:\{cache=.*\})?) (\S+)$/gm)) (series[name] ??= []).push(+value);
  const pairs = Object.entries(series).map(([name, values]) => [name, overReplicas(name, values)]);
  samples.push({ ...Object.fromEntries(pairs), time: performance.now() / 1000 });
  samples.splice(0, samples.length - POINTS);
}

function svg(tag, attributes) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  return element;
}

function plot({ title, back, show, top, lines }) {
  const series = Object.values(lines).map((line) => samples.map((now, at) => {
    const before = samples[Math.max(0, at - back)];
    return line((name) => Math.max(0, now[name] - before[name]), now.time - before.time, now);
  }));
  const highest = top ?? Math.max(1, ...series.flat().filter(Number.isFinite));
  const width = Math.max(20, samples.length - 1);
  const picture = svg("svg", { viewBox: `0 -3 ${width} 105`, preserveAspectRatio: "none", role: "img", "aria-label": title });
  const legend = Object.keys(lines).map((name, index) => {
    const points = series[index].flatMap((value, at) => (Number.isFinite(value) ? `${at},${100 - (100 * value) / highest}` : []));
    picture.append(svg("polyline", { class: `line-${index}`, points: points.join(" ") }));
    const last = series[index].at(-1);
    return make("span", { className: `line-${index}` }, `${name} ${Number.isFinite(last) ? show(last) : "–"}`);
  });
  const scale = make("span", { className: "quiet" }, ` · up to ${show(highest)}`);
  return make("div", { className: "card" }, make("h3", {}, title, scale), picture, make("div", { className: "legend" }, ...legend));
}

function showOverview() {
  if (!samples.length) return;
  $("figures").replaceChildren(...Object.entries(FIGURES).map(([name, figure]) => make(
    "div", { className: "card" },
    make("div", { className: "quiet" }, name), make("div", { className: "figure" }, figure(samples.at(-1))),
  )));
  $("plots").replaceChildren(...PLOTS.map(plot));
}
