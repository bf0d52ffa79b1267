// Whatever comes from the server reaches the page through `make` or `textContent`, so it stays text.
const $ = (id) => document.getElementById(id);
const user = { key: sessionStorage.getItem("key"), admin: false };

function make(tag, properties = {}, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

const row = (...cells) => make("tr", {}, ...cells.map((cell) => make("td", {}, cell ?? "")));
const number = (value) => value.toLocaleString("en", { maximumFractionDigits: value < 10 ? 1 : 0 });
const percent = (share) => `${Math.round(100 * share)}%`;
const chosenTenant = () => (user.admin ? $("tenant").value.trim() : "");

function notify(text, failed = false) {
  Object.assign($("notice"), { textContent: text, hidden: !text, className: failed ? "failed" : "" });
}

// For event handlers: a failure is shown, and a form is not submitted.
const guarded = (work) => async (event) => {
  if (event?.type === "submit") event.preventDefault();
  try {
    await work(event);
  } catch (error) {
    notify(error.message, true);
  }
};

// Paths are relative, so the console works under a proxy's prefix too.
async function call(path, { query = {}, json, ...options } = {}) {
  const headers = user.key ? { authorization: `Bearer ${user.key}` } : {};
  if (chosenTenant() && path.startsWith("v1/")) headers["x-polyrank-tenant"] = chosenTenant();
  if (json) {
    Object.assign(options, { method: "POST", body: JSON.stringify(json) });
    headers["content-type"] = "application/json";
  }
  const given = new URLSearchParams(Object.entries(query).filter(([, value]) => value));
  const response = await fetch(`${path}?${given}`, { ...options, headers });
  if (response.ok) return response;
  const body = await response.json().catch(() => null);
  throw Object.assign(new Error(body?.error?.message ?? `The server answered ${response.status}`), { status: response.status });
}

const get = async (path, query) => (await call(path, { query })).json();
