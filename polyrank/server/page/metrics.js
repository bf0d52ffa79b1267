// Reads `/metrics`, which only the operator may. Each series is {name, labels, value}, without the prefix `polyrank_`.
async function readMetrics(signal) {
  const response = await call("metrics", { signal });
  const text = await response.text().catch(() => Promise.reject(new NoAnswer("GET")));
  return [...text.matchAll(/^polyrank_(\w+)(?:\{(.*)\})? (\S+)$/gm)]
    .filter(([, name]) => !name.endsWith("_bucket"))
    .map(([, name, labels = "", value]) => ({ name, labels: parseLabels(labels), value: Number(value) }));
}

function parseLabels(text) {
  const pairs = [...text.matchAll(/(\w+)="((?:[^"\\]|\\.)*)"/g)];
  return Object.fromEntries(pairs.map(([, name, value]) => [name, value.replace(/\\(["\\])/g, "$1")]));
}

// The values of a metric's series that have these labels: one for each replica, and for each value of other labels.
function valuesOf(metrics, name, labels = {}) {
  const matches = (series) => Object.entries(labels).every(([label, value]) => series.labels[label] === value);
  return metrics.filter((series) => series.name === name && matches(series)).map((series) => series.value);
}

const totalOf = (metrics, name, labels) => sum(valuesOf(metrics, name, labels));
