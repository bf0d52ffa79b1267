// Asks the server how it is, every second, and says so in the header.
const WATCH_TIMEOUT_SECONDS = 10;
const STATE_TONES = { healthy: "good", stopped: "bad", unknown: "bad" };
const problems = { server: "", view: "" };
let serverState = "unknown";

// The server's problem explains the view's, so only the first is shown.
function showProblem(source, text) {
  problems[source] = text;
  const first = problems.server || problems.view;
  if ($("problem").textContent !== first) $("problem").textContent = first;
  $("problem").hidden = !first;
}

// Returns whether every replica's engine is healthy. The operator's answer is also a sample for the overview.
async function checkServer() {
  const signal = AbortSignal.timeout(1000 * WATCH_TIMEOUT_SECONDS);
  if (user.admin) {
    const metrics = await readMetrics(signal);
    addSample(metrics);
    return valuesOf(metrics, "healthy").every(Boolean);
  }
  try {
    await get("health", {}, { signal });
    return true;
  } catch (error) {
    if (error.status === 503) return false;
    throw error;
  }
}

async function watchServer() {
  try {
    serverState = (await checkServer()) ? "healthy" : "stopped";
    dismissOutageNotice();
    if (problems.server) refresh();
    showProblem("server", "");
  } catch (error) {
    serverState = "unknown";
    addSample(null);
    markStale();
    showProblem("server", `${error.message}. Trying again…`);
  }
  const text = serverState === "unknown" ? "No connection" : `Engine ${serverState}`;
  draw("status", text, () => badge(text, STATE_TONES[serverState]));
  if (shown.view === overviewView) drawOverview();
  setTimeout(watchServer, 1000);
}
