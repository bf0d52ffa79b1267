// Draws lines over the last two minutes. A line has a gap wherever its value is not a number.
const PLOT_SECONDS = 120;

function svg(tag, attributes) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  return element;
}

// The next of 1, 2, 4 or 10 times a power of ten, so that half of it is round too.
function roundUp(value) {
  const power = 10 ** Math.floor(Math.log10(value));
  return power * [1, 2, 4, 10].find((factor) => factor * power >= value);
}

// Each stretch starts with a step of no length, which shows a lone point as a dot.
function pathOf(points, now, top) {
  return points.map(({ time, value }, index) => {
    if (!Number.isFinite(value)) return "";
    const x = 100 - (100 * (now - time)) / (1000 * PLOT_SECONDS);
    const place = `${x.toFixed(2)},${(100 - (100 * value) / top).toFixed(2)}`;
    return Number.isFinite(points[index - 1]?.value) ? `L${place}` : `M${place}h0`;
  }).join("");
}

// `lines` has each line's points, as {time, value}, by its name. The scale goes up to `leastTop` or more.
function plot(title, lines, format, leastTop) {
  const now = Date.now();
  const values = Object.values(lines).flat().map((point) => point.value).filter(Number.isFinite);
  const top = roundUp(Math.max(leastTop, ...values));
  const picture = svg("svg", { viewBox: "0 0 100 100", preserveAspectRatio: "none", role: "img", "aria-label": title });
  picture.append(svg("path", { class: "rules", d: "M0,0H100M0,50H100M0,100H100" }));
  const legend = Object.entries(lines).map(([name, points], index) => {
    picture.append(svg("path", { class: `line line-${index}`, d: pathOf(points, now, top) }));
    return make("span", { className: `line-${index}` }, `${name} ${orDash(points.at(-1)?.value, format)}`);
  });
  const scale = [top, top / 2, 0].map((value) => quiet(format(value)));
  const times = [1, 0.5, 0].map((share) => quiet(clock(now - 1000 * PLOT_SECONDS * share)));
  return make("div", { className: "card plot" },
    make("h3", {}, title),
    make("div", { className: "scale" }, scale),
    picture,
    make("div", { className: "times" }, times),
    make("div", { className: "legend" }, legend),
  );
}
