// One adapter: its versions, and the steps of a rollout. Each action takes its tenant from the record on screen.
const STATUSES = { staged: ["staged", "warning"], promoted: ["served before"], rolled_back: ["rolled back"] };
const MOST_COMPARED = 4;

const selectorOf = ({ name, version }) => `${name}@${version}`;

function changeAdapter(method, adapter, { action = "", json, selector = adapter.name }) {
  return send(method, adapterPath(selector) + action, { query: ownerQuery(adapter.tenant), json });
}

// The share of the name's requests that each version gets. A suspended version's users go to the others.
function sharesOf({ versions, traffic }) {
  const weightOf = (version) => (traffic ? (traffic[version.version] ?? 0) : Number(version.current));
  const weights = versions.map((version) => (version.suspended_by ? 0 : weightOf(version)));
  return new Map(versions.map(({ version }, index) => [version, weights[index] / (sum(weights) || 1)]));
}

function openSplit(adapter) {
  const shares = sharesOf(adapter);
  const offered = adapter.versions.filter((version) => !version.suspended_by);
  const shareField = ({ version, current }) => {
    const value = Number((100 * shares.get(version)).toFixed(2));
    const control = input(`share-${version}`, { type: "number", min: 0, max: 100, step: "any", value });
    return field(`Version ${version}${current ? " (current)" : ""}, %`, control);
  };
  openDialog({
    title: `Split the traffic of ${adapter.name}${audience(adapter.tenant)}`,
    verb: "Split",
    content: [
      make("div", { className: "fields" }, offered.map(shareField)),
      hint("Requests with the same user get the same version. Giving 100% to the current version ends the split."),
    ],
    async work(controls) {
      const given = offered.map(({ version }) => [version, Number(controls[`share-${version}`].value)]);
      const total = sum(given.map(([, share]) => share));
      if (Math.abs(total - 100) > 0.05) throw new Error(`The shares come to ${Number(total.toFixed(2))}%, not 100%`);
      const weights = Object.fromEntries(given.filter(([, share]) => share));
      const { traffic } = await changeAdapter("PUT", adapter, { action: "/traffic", json: { weights } });
      await changed(traffic ? `The traffic of ${adapter.name} is split` : `The split of ${adapter.name} has ended`);
    },
  });
}

// `action` is "/promote" or "/rollback". It names the version, so even a stale page does what its dialog says.
function makeCurrentButton(verb, action, adapter, version) {
  return confirmingButton(verb, {
    title: `Serve version ${version} of ${adapter.name}${audience(adapter.tenant)}?`,
    text: `It gets all new requests${adapter.traffic ? ", and the split ends" : ""}. Open ones finish on their version.`,
    async work() {
      await changeAdapter("POST", adapter, { action, json: { version } });
      await changed(`Version ${version} of ${adapter.name} is serving`);
    },
  });
}

// Returns the work of setting flags on a name or a version, which then reports `outcome`.
const patching = (adapter, selector, json, outcome) => async () => {
  await changeAdapter("PATCH", adapter, { selector, json });
  await changed(`${selector} ${outcome}`);
};

function suspensionButton(adapter, selector, isSuspended) {
  if (isSuspended) return button("Resume", patching(adapter, selector, { suspended: false }, "is resumed"));
  return confirmingButton("Suspend", {
    title: `Suspend ${selector}${audience(adapter.tenant)}?`,
    text: "Its open requests are aborted, and it takes no new ones until it is resumed.",
    danger: true,
    work: patching(adapter, selector, { suspended: true }, "is suspended"),
  });
}

function nameActions(adapter) {
  const { name, tenant, versions, pinned, rollback_target: target } = adapter;
  const pinning = patching(adapter, name, { pinned: !pinned }, pinned ? "is not pinned" : "is pinned in memory");
  return [
    button("Add a version", () => openUpload(tenant, name), "primary"),
    adapter.current && versions.length > 1 && button("Split traffic", () => openSplit(adapter)),
    target !== null && makeCurrentButton(`Roll back to ${target}`, "/rollback", adapter, target),
    user.admin && button(pinned ? "Unpin" : "Pin", pinning),
    user.admin && suspensionButton(adapter, name, adapter.name_suspended),
    confirmingButton("Remove", {
      title: `Remove ${name}${audience(tenant)}?`,
      text: `This deletes its ${counted(versions.length, "version")}, and cannot be undone.`,
      danger: true,
      async work() {
        await changeAdapter("DELETE", adapter, {});
        goTo(addressOf("adapters"));
        await changed(`${name} is removed`);
      },
    }),
  ];
}

function versionActions(adapter, version) {
  const selector = selectorOf(version);
  const { kept, suspended_by: suspendedBy } = version;
  const keeping = patching(adapter, selector, { kept: !kept }, kept ? "may be dropped when old" : "is kept when old");
  const save = () => download(`${adapterPath(selector)}/download`, ownerQuery(adapter.tenant), `${selector}.zip`);
  const canPromote = !suspendedBy && (!version.current || adapter.traffic !== null);
  return make("div", { className: "actions" },
    canPromote && makeCurrentButton("Promote", "/promote", adapter, version.version),
    button(kept ? "Release" : "Keep", keeping),
    button("Download", save),
    (user.admin || suspendedBy !== "operator") && suspensionButton(adapter, selector, suspendedBy),
    !version.serving && confirmingButton("Remove", {
      title: `Remove ${selector}${audience(adapter.tenant)}?`,
      text: "This deletes the version, and cannot be undone.",
      danger: true,
      async work() {
        await changeAdapter("DELETE", adapter, { selector });
        await changed(`${selector} is removed`);
      },
    }),
  );
}

function versionBadges(version) {
  const status = version.serving ? badge("in the split", "warning") : badge(...STATUSES[version.status]);
  return together(
    version.current ? badge("current", "good") : status,
    version.suspended_by && badge(`suspended by the ${version.suspended_by}`, "bad"),
    version.kept && badge("kept"),
  );
}

function versionsTable(adapter) {
  const shares = sharesOf(adapter);
  const traffic = (share) => together(make("meter", { value: share }), finePercent(share));
  const origin = ({ created, rank, size, digest, source }) => make("div", { title: `From ${source}` },
    make("div", {}, date(created)),
    quiet(`rank ${rank} · ${byteSize(size)} · ${digest.slice(0, 8)}`),
  );
  const columns = [
    { title: "Version", cell: ({ version }) => `Version ${version}` },
    { title: "State", cell: versionBadges },
    { title: "Traffic", cell: ({ version }) => traffic(shares.get(version)) },
    { title: "Added", cell: origin },
    { title: "", cell: (version) => versionActions(adapter, version) },
  ];
  return table(columns, adapter.versions);
}

// The playground, with the serving versions and then the newest.
function comparisonAddress({ versions }) {
  const usable = versions.filter((version) => !version.suspended).sort((a, b) => b.serving - a.serving);
  return addressOf("playground", { models: usable.slice(0, MOST_COMPARED).map(selectorOf).join(",") });
}

const rolloutView = {
  section: "rollout",
  refreshSeconds: 5,
  async load({ name, tenant }) {
    const adapter = await get(adapterPath(name), ownerQuery(tenant));
    adapter.versions.sort((a, b) => b.version - a.version);
    return { adapter, results: await loadResults(adapter) };
  },
  draw({ adapter, results }) {
    $("all-adapters").href = addressOf("adapters");
    $("all-adapters").textContent = `Adapters${audience(adapter.tenant)}`;
    $("compare").href = comparisonAddress(adapter);
    $("results-period").textContent = results.period;
    const tier = badge(adapter.tier, TIER_TONES[adapter.tier]);
    draw("rollout-title", adapter, () => together(adapter.name, tier, nameBadges(adapter)));
    draw("rollout-actions", adapter, () => nameActions(adapter));
    draw("versions", adapter, () => versionsTable(adapter));
    draw("results", results, () => resultsTable(results));
  },
};
