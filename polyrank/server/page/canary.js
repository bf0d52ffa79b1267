// Compares an adapter's versions by their requests. The operator's figures come from the metrics. A tenant cannot read
// those, so its figures come from its usage records, which have no time to first token.
const RECORDS_SECONDS = 3600;
const MOST_RECORDS = 10_000;

async function resultsFromMetrics({ name, tenant, versions }) {
  const metrics = await readMetrics(AbortSignal.timeout(1000 * READ_SECONDS));
  const rows = versions.map(({ version }) => {
    const labels = { owner: tenant ?? "@operator", adapter: name, version: String(version) };
    const total = (metric, more) => totalOf(metrics, `version_${metric}`, { ...labels, ...more });
    return {
      version,
      requests: total("requests_total"),
      completed: total("requests_total", { outcome: "completed" }),
      failed: total("requests_total", { outcome: "failed" }),
      tokens: total("tokens_total", { kind: "completion" }),
      seconds: total("request_seconds_sum"),
      firstToken: total("first_token_seconds_sum") / total("first_token_seconds_count"),
    };
  });
  return { rows, period: "since the server started" };
}

async function resultsFromRecords({ name, versions }) {
  const start = new Date(Date.now() - 1000 * RECORDS_SECONDS).toISOString();
  const { data, has_more } = await get("v1/usage/requests", { start, limit: MOST_RECORDS });
  const rows = versions.map(({ version, digest }) => {
    const isThis = (used) => used.name === name && used.version === version && used.digest === digest;
    const records = data.filter((record) => record.adapters.some(isThis));
    const completed = records.filter((record) => record.outcome === "completed");
    return {
      version,
      requests: records.length,
      completed: completed.length,
      failed: records.filter((record) => record.outcome === "failed").length,
      tokens: sum(records.map((record) => record.completion_tokens)),
      seconds: sum(completed.map((record) => record.seconds)),
    };
  });
  const period = has_more ? `in your first ${number(MOST_RECORDS)} requests of the last hour` : "in the last hour";
  return { rows, period };
}

const loadResults = (adapter) => (user.admin ? resultsFromMetrics : resultsFromRecords)(adapter);

function resultsTable({ rows }) {
  const share = (count, row) => finePercent(count / row.requests);
  const failures = (row) => make("span", { className: row.failed ? "failed" : "" }, share(row.failed, row));
  const columns = [
    { title: "Version", cell: (row) => `Version ${row.version}` },
    { title: "Requests", numeric: true, cell: (row) => number(row.requests) },
    { title: "Completed", numeric: true, cell: (row) => share(row.completed, row) },
    { title: "Failed", numeric: true, cell: failures },
    { title: "Mean tokens", numeric: true, cell: (row) => number(row.tokens / row.requests) },
    user.admin && { title: "Mean first token", numeric: true, cell: (row) => orDash(row.firstToken, duration) },
    { title: "Mean duration", numeric: true, cell: (row) => orDash(row.seconds / row.completed, duration) },
  ];
  return table(present(columns), rows.filter((row) => row.requests), "No request has used these versions.");
}
