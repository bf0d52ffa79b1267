// Shows the view that the address names, and keeps it fresh. A view has:
//   section          the id of its element
//   enter(address)   optional: resets its state when the address changes
//   load(address)    fetches its data, and changes nothing in its section
//   draw(data, address)
//   refreshSeconds   optional: how often it is loaded again
// A section shows only data that was loaded for the present address. If a refresh fails, that data is marked as old.
const RETRY_SECONDS = 2;
let shown = null; // {view, address, hash, loadedAt}
let latestLoad = 0;
let refreshTimer;

function viewOf({ page, name, tenant }) {
  if (page === "adapters") return name ? rolloutView : adaptersView;
  if (page === "tenants") return tenant ? tenantView : tenantsView;
  return { overview: overviewView, usage: usageView, playground: playgroundView }[page];
}

function enterAddress() {
  const links = [...document.querySelectorAll("nav a:not([hidden])")];
  const address = currentAddress();
  const current = links.find((link) => link.dataset.page === address.page) ?? links[0];
  address.page = current.dataset.page;
  for (const link of links) {
    link.href = addressOf(link.dataset.page);
    link.ariaCurrent = link === current ? "page" : null;
  }
  $("tenant").value = address.tenant;
  $("tenant-field").hidden = !user.admin || address.page === "overview";
  for (const section of document.querySelectorAll("main > section")) section.hidden = true;
  $("updated").textContent = "Loading…";
  showProblem("view", "");
  shown = { view: viewOf(address), address, hash: location.hash, loadedAt: null };
  shown.view.enter?.(address);
}

// The caller refreshes.
function goTo(hash) {
  history.pushState(null, "", hash);
}

async function refresh() {
  clearTimeout(refreshTimer);
  if (shown?.hash !== location.hash) enterAddress();
  const { view, address } = shown;
  const load = ++latestLoad;
  let seconds = view.refreshSeconds;
  try {
    const data = await view.load(address);
    if (load !== latestLoad) return;
    view.draw(data, address);
    showLoaded();
  } catch (error) {
    if (load !== latestLoad) return;
    showLoadFailure(error);
    seconds = error.status < 500 ? seconds : RETRY_SECONDS;
  }
  if (seconds) refreshTimer = setTimeout(refreshWhenVisible, 1000 * seconds);
}

function refreshWhenVisible() {
  if (user.signedIn && !document.hidden) refresh();
}

function showLoaded() {
  const { view } = shown;
  shown.loadedAt = Date.now();
  $(view.section).hidden = false;
  $(view.section).classList.remove("stale");
  $("updated").textContent = view.refreshSeconds ? `Updated at ${clock(shown.loadedAt)}` : "";
  showProblem("view", "");
}

// What is gone or forbidden is hidden. After any other failure the controls stay, since one of them may be its cause.
function showLoadFailure(error) {
  const section = $(shown.view.section);
  if ([403, 404].includes(error.status)) section.hidden = true;
  markStale();
  showProblem("view", error.message);
}

function markStale() {
  const section = $(shown.view.section);
  if (shown.view === overviewView) return;
  section.classList.add("stale");
  $("updated").textContent = section.hidden ? "" : `Out of date: last updated at ${clock(shown.loadedAt)}`;
}

addEventListener("hashchange", () => {
  for (const dialog of document.querySelectorAll("dialog")) dialog.close();
  if (user.signedIn) refresh();
});
document.addEventListener("visibilitychange", refreshWhenVisible);
$("tenant").onchange = () => {
  location.hash = addressOf(shown.address.page, { tenant: $("tenant").value.trim() });
};
