// Signs in, and starts the page.
const INVALID_KEY = "That key is not valid. It may be mistyped, revoked or expired";

// Only a refusal shows that the key is a tenant's. Any other failure says nothing about it.
async function identify() {
  const unlessForbidden = (error) => (error.status === 403 ? null : Promise.reject(error));
  user.admin = Boolean(await listTenants().catch(unlessForbidden));
  // The operator calls this route as the tenant `default`, which may be suspended.
  const listed = await get("v1/models").catch((error) => (user.admin ? unlessForbidden(error) : Promise.reject(error)));
  $("model").textContent = listed?.data[0].id ?? "";
}

function askForKey(reason) {
  $("sign-in").hidden = false;
  $("sign-in-failure").textContent = reason;
  $("sign-in-failure").hidden = !reason;
  $("key").select();
}

function refusalOfKey(error) {
  if (error.status === 401) return user.key ? INVALID_KEY : "";
  if (error.status === 400) return "The console takes the admin key or a tenant's, not the gateway's";
  return error.message;
}

async function start(reason) {
  try {
    await identify();
  } catch (error) {
    const isRefused = [400, 401, 403].includes(error.status);
    showProblem("server", isRefused ? "" : `${error.message}. Trying again…`);
    if (isRefused) return askForKey(reason || refusalOfKey(error));
    await new Promise((resolve) => setTimeout(resolve, 1000 * RETRY_SECONDS));
    return start(reason);
  }
  user.signedIn = true;
  if (user.key) sessionStorage.setItem("key", user.key);
  for (const element of document.querySelectorAll("[data-admin]")) element.hidden = !user.admin;
  $("key").value = "";
  $("sign-in").hidden = true;
  $("sign-out").hidden = !user.key;
  document.querySelector("nav").hidden = false;
  showProblem("server", "");
  refresh();
  watchServer();
}

$("sign-in").onsubmit = async (event) => {
  event.preventDefault();
  user.key = $("key").value.trim();
  if (/[^ -\xff]/.test(user.key)) return askForKey(INVALID_KEY); // a header cannot carry it
  $("enter").disabled = true;
  await start();
  $("enter").disabled = false;
};
$("sign-out").onclick = () => signOut();

start(sessionStorage.getItem("reason"));
sessionStorage.removeItem("reason");
