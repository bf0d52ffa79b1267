const MOST_USAGE_ROWS = 500;

async function listTenants() {
  const tenants = [];
  for (let more = true; more; ) {
    const page = await get("admin/tenants", { after: tenants.at(-1)?.id });
    tenants.push(...page.data);
    more = page.has_more;
  }
  $("tenant-ids").replaceChildren(...tenants.map(({ id }) => make("option", { value: id })));
  return tenants;
}

function tenantRow({ id, weight, sharing, limits, suspended }) {
  const set = Object.entries(limits).filter(([, value]) => value !== null);
  const text = set.map(([name, value]) => `${name.replaceAll("_", " ")} ${number(value)}`).join(", ");
  return row(id, weight, sharing, text || "none", suspended ? "suspended" : "active");
}

async function showTenants() {
  if (user.admin) $("tenant-rows").replaceChildren(...(await listTenants()).map(tenantRow));
  const start = new Date(Date.now() - 1000 * $("period").value).toISOString();
  const { data } = await get(user.admin ? "admin/usage" : "v1/usage", { start, tenant: chosenTenant() });
  const busiest = data.sort((a, b) => b.requests - a.requests).slice(0, MOST_USAGE_ROWS);
  $("usage-rows").replaceChildren(...busiest.map((each) => row(
    each.tenant, each.adapter ?? make("span", { className: "quiet" }, "the base model"),
    ...[each.requests, each.prompt_tokens, each.cached_tokens, each.completion_tokens].map(number),
  )));
  $("usage-cut").textContent = data.length > busiest.length ? `The ${busiest.length} busiest of ${number(data.length)}` : "";
}

$("period").onchange = guarded(showTenants);
