// Builds elements and formats values. Whatever the server sends reaches the page through `make` or `textContent`, so
// it stays text.
const $ = (id) => document.getElementById(id);
const MIB = 2 ** 20;

// Children that are false, null or undefined are left out.
function make(tag, properties = {}, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...present(children));
  return element;
}

const present = (children) => children.flat().filter((child) => child !== false && child != null);
const quiet = (text) => make("span", { className: "quiet" }, text);
const badge = (text, tone = "") => make("span", { className: `badge ${tone}` }, text);
const link = (text, href) => make("a", { href }, text);
const together = (...children) => make("span", { className: "together" }, ...children);

const number = (value) => value.toLocaleString("en", { maximumFractionDigits: value < 10 ? 1 : 0 });
const percent = (share) => `${number(100 * share)}%`;
const finePercent = (share) => share.toLocaleString("en", { style: "percent", maximumFractionDigits: 2 });
const byteSize = (bytes) => (bytes < MIB ? `${number(bytes / 1024)} KiB` : `${number(bytes / MIB)} MiB`);
const duration = (seconds) => (seconds < 1 ? `${number(1000 * seconds)} ms` : `${number(seconds)} s`);
const counted = (count, noun) => `${number(count)} ${noun}${count === 1 ? "" : "s"}`;
const clock = (milliseconds) => new Date(milliseconds).toLocaleTimeString("en-GB");
const date = (seconds) => new Date(1000 * seconds).toLocaleString("en-GB", { dateStyle: "medium", timeStyle: "short" });
const orDash = (value, format) => (Number.isFinite(value) ? format(value) : "–");
const sum = (values) => values.reduce((total, value) => total + value, 0);

const drawnFrom = new Map();

// Redraws an element only if its data has changed, so that a refresh takes neither the focus nor a selection.
function draw(id, data, build) {
  const text = JSON.stringify(data);
  if (drawnFrom.get(id) === text) return;
  drawnFrom.set(id, text);
  $(id).replaceChildren(...present([build()]));
}

// Each column is {title, cell, numeric}. On a narrow screen a row becomes a card, whose cells show their titles.
function table(columns, rows, textIfEmpty) {
  if (!rows.length) return make("p", { className: "card empty" }, textIfEmpty);
  const alignment = (column) => ({ className: column.numeric ? "numeric" : "" });
  const cell = (column, row) => {
    const element = make("td", alignment(column), column.cell(row));
    element.dataset.title = column.title;
    return element;
  };
  const head = make("tr", {}, columns.map((column) => make("th", alignment(column), column.title)));
  const body = rows.map((row) => make("tr", {}, columns.map((column) => cell(column, row))));
  return make("table", {}, make("thead", {}, head), make("tbody", {}, body));
}

function figure(title, ...value) {
  return make("div", { className: "card summary" }, quiet(title), make("div", { className: "figure" }, ...value));
}
