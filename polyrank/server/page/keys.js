// A tenant's keys: making, labelling and revoking them.
const EXPIRIES = { "stay valid": "", "expire in a day": 86400, "expire in an hour": 3600, "expire now": 0 };

const keysPath = (tenant) => `${tenantPath(tenant.id)}/keys`;
const labelField = (value = "") => field("Label", input("label", { value, maxLength: 200 }));
const labelOf = (controls) => controls.label.value.trim() || null;

function showSecret(tenant, key) {
  const secret = input("secret", { value: key, readOnly: true, onfocus: () => secret.select() });
  const copy = button("Copy", async () => {
    await navigator.clipboard.writeText(key);
    copy.textContent = "Copied";
  });
  openDialog({
    title: `The new key of ${tenant.id}`,
    dismiss: "Done",
    // Browsers offer the clipboard only over HTTPS and on localhost.
    content: [field("New key", secret), isSecureContext && copy, hint("Copy it now. It cannot be shown again.")],
  });
}

function openNewKey(tenant) {
  openDialog({
    title: `Make a key for ${tenant.id}`,
    verb: "Make",
    content: [labelField(), tenant.keys.length > 0 && field("Its other keys", select("expiry", EXPIRIES))],
    async work(controls) {
      const seconds = controls.expiry?.value;
      const json = { label: labelOf(controls), expire_others_in: seconds ? Number(seconds) : null };
      showSecret(tenant, (await send("POST", keysPath(tenant), { json })).key);
      refresh();
    },
  });
}

function keyActions(tenant, key) {
  const path = `${keysPath(tenant)}/${segment(key.id)}`;
  const relabel = () => openDialog({
    title: `Label the key ${key.id}`,
    verb: "Save",
    content: [labelField(key.label ?? "")],
    async work(controls) {
      await send("PATCH", path, { json: { label: labelOf(controls) } });
      await changed("The label is saved");
    },
  });
  const revoke = confirmingButton("Revoke", {
    title: `Revoke the key ${key.label ?? key.id} of ${tenant.id}?`,
    text: "It stops working at once. This cannot be undone.",
    danger: true,
    async work() {
      await changed("The key is revoked", (await send("DELETE", path)).warning);
    },
  });
  return make("div", { className: "actions" }, button("Relabel", relabel), revoke);
}

// `usage` is this month's, by key.
function keysTable(tenant, usage) {
  const requests = (key) => sum(usage.filter((row) => row.key === key.id).map((row) => row.requests));
  const columns = [
    { title: "Label", cell: (key) => key.label ?? quiet("no label") },
    { title: "Id", cell: (key) => make("code", {}, key.id) },
    { title: "Made", cell: (key) => date(key.created) },
    { title: "Expires", cell: (key) => (key.expires ? date(key.expires) : quiet("never")) },
    { title: "Requests this month", numeric: true, cell: (key) => number(requests(key)) },
    { title: "", cell: (key) => keyActions(tenant, key) },
  ];
  return table(columns, tenant.keys, "This tenant has no keys.");
}
