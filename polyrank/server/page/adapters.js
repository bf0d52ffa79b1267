const PAGE = 50;
let adaptersAfter = "";

// A browser would resolve "." and ".." in a path, however they are escaped.
function adapterPath(name) {
  if (name === "." || name === "..") throw new Error("A browser cannot ask for an adapter of that name");
  return `${user.admin ? "admin" : "v1"}/adapters${name ? `/${encodeURIComponent(name)}` : ""}`;
}
const owner = () => ({ tenant: chosenTenant() });

async function rollBack(name, version) {
  await call(`${adapterPath(name)}/rollback`, { query: owner(), json: { version } });
  notify(`${name} is at version ${version}`);
  await showAdapters();
}

async function offerVersions(name, button) {
  const { versions } = await get(adapterPath(name), owner());
  const others = versions.filter((each) => !each.current).map(({ version, created }) => make("button", {
    type: "button", title: new Date(1000 * created).toLocaleString(), onclick: guarded(() => rollBack(name, version)),
  }, `Roll back to ${version}`));
  button.replaceWith(...(others.length ? others : ["No other version is stored"]));
}

function adapterRow({ name, version, rank, size, tier, digest, source, pinned, suspended, modality }) {
  const notes = [pinned && "pinned", suspended && "suspended", modality && `for ${modality}`].filter(Boolean);
  const versions = make("button", { type: "button", onclick: guarded(() => offerVersions(name, versions)) }, "Versions");
  const place = make("span", { className: tier }, [tier, ...notes].join(", "));
  return row(name, version, rank, `${number(size / 2 ** 20)} MiB`, place, digest.slice(0, 12), source, versions);
}

async function showAdapters() {
  const { data, has_more } = await get(adapterPath(), { ...owner(), after: adaptersAfter, limit: PAGE });
  $("adapter-rows").replaceChildren(...data.map(adapterRow));
  const turnTo = (name) => guarded(() => ((adaptersAfter = name), showAdapters()));
  Object.assign($("first-adapters"), { disabled: !adaptersAfter, onclick: turnTo("") });
  Object.assign($("more-adapters"), { disabled: !has_more, onclick: turnTo(data.at(-1)?.name) });
}

$("upload").onsubmit = guarded(async () => {
  const body = new FormData();
  for (const file of $("upload-files").files) body.append(file.name, file);
  notify("Uploading…");
  const response = await call(adapterPath($("upload-name").value), { method: "PUT", query: owner(), body });
  const { name, version, notices } = await response.json();
  notify([`${name} is at version ${version}`, ...notices].join(". "));
  $("upload").reset();
  await showAdapters();
});
