// Calls the server's routes with the user's key. Paths are relative, so the console works under a proxy's prefix too.
const READ_SECONDS = 40; // longer than the server gives a query of usage
const user = { key: sessionStorage.getItem("key"), admin: false, signedIn: false };

class Refusal extends Error {
  constructor(message, status) {
    super(message);
    this.status = status;
  }
}

class NoAnswer extends Error {
  constructor(method) {
    super(method === "GET" ? "The server does not answer" : "The server did not answer, so the outcome is not known");
  }
}

// `actAs` is the tenant for whom the operator calls a tenants' route.
async function call(path, { method = "GET", query = {}, json, body, actAs, signal } = {}) {
  const headers = {};
  if (user.key) headers.authorization = `Bearer ${user.key}`;
  if (actAs) headers["x-polyrank-tenant"] = actAs;
  if (json) headers["content-type"] = "application/json";
  const options = { method, headers, signal, cache: "no-store", body: json ? JSON.stringify(json) : body };
  const response = await fetch(path + queryString(query), options).catch(() => null);
  if (!response) throw new NoAnswer(method);
  if (response.ok) return response;
  if (response.status === 401 && user.signedIn) signOut("Your key is no longer valid. Sign in with another");
  const message = (await response.json().catch(() => null))?.error?.message;
  if (!message && response.status >= 502) throw new NoAnswer(method); // a proxy's own error page
  throw new Refusal(message ?? `The server answered ${response.status}`, response.status);
}

async function get(path, query, options) {
  const response = await call(path, { query, signal: AbortSignal.timeout(1000 * READ_SECONDS), ...options });
  return response.json().catch(() => Promise.reject(new NoAnswer("GET")));
}

const send = async (method, path, options) => (await call(path, { method, ...options })).json();

// The operator's route, or the tenant's of the same name.
const ownRoute = (name) => `${user.admin ? "admin" : "v1"}/${name}`;

// A browser would resolve "." and ".." in a path, however they are escaped.
function segment(name) {
  if (name === "." || name === "..") throw new Error(`A browser cannot ask for the name "${name}"`);
  return encodeURIComponent(name);
}

// A plain link would not carry the key.
async function download(path, query, filename) {
  const href = URL.createObjectURL(await (await call(path, { query })).blob());
  make("a", { href, download: filename }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

// Reloading drops all that the key was shown.
function signOut(reason = "") {
  user.signedIn = false;
  sessionStorage.removeItem("key");
  sessionStorage.setItem("reason", reason);
  location.reload();
}
