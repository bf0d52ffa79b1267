// Usage in a period, as a table and as a CSV file.
const MOST_USAGE_ROWS = 500;
const MONTHS_OFFERED = 13;
const DAY_MS = 86_400_000;
const COUNTS = {
  requests: "Requests",
  prompt_tokens: "Prompt tokens",
  cached_tokens: "Of those, cached",
  completion_tokens: "Completion tokens",
};
const ADAPTER_COLUMN = { title: "Adapter", cell: (row) => row.adapter ?? quiet("the base model") };
const DIVISION_COLUMNS = {
  tenant: [],
  adapter: [ADAPTER_COLUMN],
  version: [ADAPTER_COLUMN, { title: "Version", cell: (row) => row.version ?? "–" }],
  key: [{ title: "Key", cell: (row) => together(row.label, make("code", {}, row.key)) }],
  day: [{ title: "Day (UTC)", cell: (row) => row.day }],
};

// As YYYY-MM, in UTC like the server's bills.
function monthBefore(months) {
  const now = new Date();
  return new Date(Date.UTC(now.getUTCFullYear(), now.getUTCMonth() - months)).toISOString().slice(0, 7);
}

// Thirty days are whole days, since older records may have been pruned to their daily totals.
function periodQuery(period) {
  const starts = {
    hour: Date.now() - DAY_MS / 24,
    day: Date.now() - DAY_MS,
    days: (Math.floor(Date.now() / DAY_MS) - 29) * DAY_MS,
  };
  return period in starts ? { start: new Date(starts[period]).toISOString() } : { month: period };
}

const usageView = {
  section: "usage",
  refreshSeconds: 10,
  async load({ tenant }) {
    const period = $("period").value;
    const query = { tenant, by: $("division").value, ...periodQuery(period) };
    if (tenant) await get(tenantPath(tenant)).catch((error) => requireUsage(tenant, error));
    return { period, query, rows: (await get(ownRoute("usage"), query)).data };
  },
  draw({ period, query, rows }, { tenant }) {
    $("usage-title").textContent = user.admin ? `Usage of ${tenant || "all tenants"}` : "Usage";
    const save = () => download(ownRoute("usage"), { ...query, format: "csv" }, `usage-${period}.csv`);
    draw("usage-actions", query, () => button("Download CSV", save));
    const counts = Object.entries(COUNTS);
    const totals = counts.map(([name, title]) => [title, number(sum(rows.map((row) => row[name])))]);
    draw("usage-totals", totals, () => totals.map((total) => figure(...total)));
    const columns = present([
      (user.admin || query.by === "tenant") && { title: "Tenant", cell: (row) => row.tenant },
      DIVISION_COLUMNS[query.by],
      counts.map(([name, title]) => ({ title, numeric: true, cell: (row) => number(row[name]) })),
    ]);
    const order = query.by === "day" ? (a, b) => b.day.localeCompare(a.day) : (a, b) => b.requests - a.requests;
    const shown = rows.toSorted(order).slice(0, MOST_USAGE_ROWS);
    draw("usage-list", shown, () => table(columns, shown, "There were no requests in this period."));
    const rest = rows.length - shown.length;
    $("usage-cut").textContent = rest ? `The totals and the CSV file have ${number(rest)} more rows.` : "";
  },
};

// A removed tenant still has its usage. An id with neither a tenant nor usage is a typing mistake.
async function requireUsage(tenant, lookUpError) {
  if (lookUpError.status !== 404) throw lookUpError;
  if (!(await get("admin/usage", { tenant, by: "tenant" })).data.length) throw lookUpError;
}

for (let months = 0; months < MONTHS_OFFERED; months++) {
  const value = monthBefore(months);
  const title = new Date(value).toLocaleString("en", { month: "long", year: "numeric", timeZone: "UTC" });
  $("months").append(make("option", { value }, title));
}
$("period").onchange = () => refresh();
$("division").onchange = () => refresh();
