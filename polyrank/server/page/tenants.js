// The operator's list of tenants, and one tenant's settings and limits.
const MOST_TENANTS_SHOWN = 200;
// The page shows a limit in its `unit`. `least` is the lowest that the server takes.
const LIMITS = [
  { name: "requests_per_minute", title: "Requests a minute", least: 1 },
  { name: "tokens_per_minute", title: "Tokens a minute", least: 1 },
  { name: "tokens_per_month", title: "Tokens a month", least: 0 },
  { name: "max_concurrent", title: "Requests in flight", least: 1 },
  { name: "max_queued", title: "Requests queued", least: 1 },
  { name: "max_adapters", title: "Adapters", least: 0 },
  { name: "max_adapter_bytes", title: "MiB of adapters", least: 0, unit: MIB },
];
const CONTROL_TOKENS = { "As the server is set": "", "Read as tokens": "tokens", "Kept as text": "text" };
const NEW_TENANT = { weight: 1, sharing: "boundaries", limits: {} };

const tenantPath = (id) => `admin/tenants/${segment(id)}`;
const billedTokens = (rows) => sum(rows.map((row) => row.prompt_tokens + row.completion_tokens));
const limitOf = (tenant, { name, unit = 1 }) => (tenant.limits[name] ?? NaN) / unit;
const suspendedBadge = (tenant) => tenant.suspended && badge("suspended", "bad");

// Also offers their ids in the header's Tenant field.
async function listTenants() {
  const tenants = [];
  for (let more = true; more; ) {
    const page = await get("admin/tenants", { after: tenants.at(-1)?.id });
    tenants.push(...page.data);
    more = page.has_more;
  }
  const ids = tenants.map(({ id }) => id);
  draw("tenant-ids", ids, () => ids.map((value) => make("option", { value })));
  return tenants;
}

function budgetUse(tenant, tokens) {
  const budget = tenant.limits.tokens_per_month;
  if (budget === null) return number(tokens);
  const meter = make("meter", { max: budget, value: tokens, className: tokens >= budget ? "full" : "" });
  return together(number(tokens), quiet(`of ${number(budget)}`), meter);
}

function limitField(tenant, limit) {
  const value = limitOf(tenant, limit);
  const defaultValue = Number.isNaN(value) ? "" : value;
  const properties = { type: "number", min: limit.least, step: limit.unit ? "any" : 1, placeholder: "no limit" };
  return field(limit.title, input(limit.name, { ...properties, defaultValue }));
}

function settingsFields(tenant) {
  const weight = { type: "number", min: 0.001, max: 1000, step: "any", required: true, defaultValue: tenant.weight };
  const sharing = { required: true, pattern: "boundaries|private|group:.+", defaultValue: tenant.sharing };
  const controlTokens = select("control_tokens", CONTROL_TOKENS);
  controlTokens.value = controlTokens.defaultValue = tenant.control_tokens ?? "";
  return [
    make("div", { className: "fields" },
      field("Weight", input("weight", weight)),
      field("Sharing", input("sharing", sharing)),
    ),
    hint("Weight sets its share of a busy engine. Sharing of cached work is boundaries, private or group:NAME."),
    field("Control tokens typed in messages", controlTokens),
    make("div", { className: "fields" }, LIMITS.map((limit) => limitField(tenant, limit))),
  ];
}

// Only what was edited, so that a change made elsewhere meanwhile is not undone.
function editedSettings(controls) {
  const isEdited = (name) => controls[name].value !== controls[name].defaultValue;
  const settings = { limits: {} };
  if (isEdited("weight")) settings.weight = controls.weight.valueAsNumber;
  if (isEdited("sharing")) settings.sharing = controls.sharing.value;
  if (isEdited("control_tokens")) settings.control_tokens = controls.control_tokens.value || null;
  for (const { name, unit = 1 } of LIMITS.filter(({ name }) => isEdited(name))) {
    settings.limits[name] = controls[name].value ? Math.round(controls[name].valueAsNumber * unit) : null;
  }
  return settings;
}

function openNewTenant() {
  openDialog({
    title: "Add a tenant",
    verb: "Add",
    content: [field("Id", input("tenant", { required: true, maxLength: 128 })), ...settingsFields(NEW_TENANT)],
    async work(controls) {
      const id = controls.tenant.value.trim();
      if (id.includes("/")) throw new Error("A tenant's id has only letters, digits and ._@+-");
      if ((await listTenants()).some((tenant) => tenant.id === id)) throw new Error(`The tenant ${id} exists already`);
      await send("PUT", tenantPath(id), { json: editedSettings(controls) });
      goTo(addressOf("tenants", { tenant: id }));
      await changed(`${id} is added. It needs a key`);
      await listTenants();
    },
  });
}

function tenantActions(tenant) {
  const { id } = tenant;
  const put = async (json, outcome) => changed(outcome, (await send("PUT", tenantPath(id), { json })).warning);
  const edit = () => openDialog({
    title: `Settings and limits of ${id}`,
    verb: "Save",
    content: settingsFields(tenant),
    work: (controls) => put(editedSettings(controls), `The settings of ${id} are saved`),
  });
  const suspend = confirmingButton("Suspend", {
    title: `Suspend ${id}?`,
    text: "Its open requests are aborted, and its keys are refused until it is resumed.",
    danger: true,
    work: () => put({ suspended: true }, `${id} is suspended`),
  });
  const remove = () => openDialog({
    title: `Remove ${id}?`,
    verb: "Remove",
    danger: true,
    content: [
      make("p", {}, "This deletes its keys and all its adapters, and cannot be undone. Its usage stays."),
      field("Type its id to confirm", input("confirmation", { required: true })),
    ],
    async work({ confirmation }) {
      if (confirmation.value.trim() !== id) throw new Error(`That is not ${id}`);
      await send("DELETE", tenantPath(id));
      goTo(addressOf("tenants", { tenant: "" }));
      await changed(`${id} is removed`);
    },
  });
  return [
    button("Edit", edit, "primary"),
    tenant.suspended ? button("Resume", () => put({ suspended: false }, `${id} is resumed`)) : suspend,
    id !== "default" && button("Remove", remove, "danger"),
  ];
}

function limitsSummary(tenant) {
  const set = LIMITS.filter((limit) => !Number.isNaN(limitOf(tenant, limit)));
  const badges = set.map((limit) => badge(`${limit.title}: ${number(limitOf(tenant, limit))}`));
  return set.length ? together(badges) : quiet("none");
}

const TENANT_COLUMNS = [
  {
    title: "Tenant",
    cell: (tenant) => together(link(tenant.id, addressOf("tenants", { tenant: tenant.id })), suspendedBadge(tenant)),
  },
  { title: "Weight", numeric: true, cell: (tenant) => tenant.weight },
  { title: "Sharing", cell: (tenant) => tenant.sharing },
  { title: "Limits", cell: limitsSummary },
  { title: "Tokens this month", cell: (tenant) => budgetUse(tenant, tenant.tokens) },
];

const tenantsView = {
  section: "tenants",
  refreshSeconds: 10,
  async load() {
    const tenants = await listTenants();
    const { data } = await get("admin/usage", { month: monthBefore(0), by: "tenant" });
    const tokens = new Map(data.map((row) => [row.tenant, billedTokens([row])]));
    return tenants.map((tenant) => ({ ...tenant, tokens: tokens.get(tenant.id) ?? 0 }));
  },
  draw(tenants) {
    $("tenant-search").oninput = () => this.draw(tenants);
    const search = $("tenant-search").value.trim().toLowerCase();
    const found = tenants.filter(({ id }) => id.toLowerCase().includes(search));
    const shown = found.slice(0, MOST_TENANTS_SHOWN);
    draw("tenant-list", shown, () => table(TENANT_COLUMNS, shown, "No tenant's id contains that."));
    const rest = found.length - shown.length;
    $("tenants-cut").textContent = rest ? `There are ${number(rest)} more. Find them by their ids.` : "";
  },
};

const tenantView = {
  section: "one-tenant",
  refreshSeconds: 10,
  async load({ tenant: id }) {
    const tenant = await get(tenantPath(id));
    const { data } = await get("admin/usage", { tenant: id, month: monthBefore(0), by: "key" });
    return { tenant, usage: data };
  },
  draw({ tenant, usage }) {
    $("new-key").onclick = () => openNewKey(tenant);
    draw("tenant-title", tenant, () => together(tenant.id, suspendedBadge(tenant)));
    draw("tenant-actions", tenant, () => tenantActions(tenant));
    draw("tenant-figures", [tenant, usage], () => [
      figure("Tokens this month", budgetUse(tenant, billedTokens(usage))),
      figure("Weight", tenant.weight),
      figure("Sharing", tenant.sharing),
      figure("Control tokens", tenant.control_tokens ?? quiet("as the server is set")),
    ]);
    draw("limits", tenant, () => LIMITS.map((limit) => {
      const value = limitOf(tenant, limit);
      return figure(limit.title, Number.isNaN(value) ? quiet("no limit") : number(value));
    }));
    draw("keys", [tenant, usage], () => keysTable(tenant, usage));
  },
};

$("add-tenant").onclick = openNewTenant;
