const VIEWS = { overview: showOverview, adapters: showAdapters, tenants: showTenants, playground: showPlayground };

function currentView() {
  const allowed = Object.keys(VIEWS).filter((name) => user.admin || name !== "overview");
  return allowed.find((name) => location.hash === `#${name}`) ?? allowed[0];
}

async function showView() {
  notify("");
  for (const name in VIEWS) {
    $(name).hidden = name !== currentView();
    document.querySelector(`a[href="#${name}"]`).ariaCurrent = $(name).hidden ? null : "page";
  }
  await VIEWS[currentView()]();
}

async function poll() {
  try {
    await sampleMetrics();
    if (currentView() === "overview") showOverview();
  } catch (error) {
    notify(error.message, true);
  }
  setTimeout(poll, 1000);
}

async function start() {
  try {
    $("model").textContent = (await get("v1/models")).data[0].id;
  } catch (error) {
    $("sign-in").hidden = false;
    if (user.key || error.status !== 401) throw error;
    return;
  }
  if (user.key) sessionStorage.setItem("key", user.key);
  user.admin = await listTenants().then(() => true, () => false);
  for (const element of document.querySelectorAll("[data-admin]")) element.hidden = !user.admin;
  $("sign-in").hidden = true;
  $("sign-out").hidden = !user.key;
  document.querySelector("nav").hidden = false;
  onhashchange = guarded(showView);
  if (user.admin) poll();
  await showView();
}

$("sign-in").onsubmit = guarded(() => ((user.key = $("key").value.trim()), start()));
$("sign-out").onclick = () => (sessionStorage.clear(), location.reload());
$("tenant").onchange = guarded(() => ((adaptersAfter = ""), showView()));
guarded(start)();
