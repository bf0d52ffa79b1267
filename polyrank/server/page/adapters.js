// The list of adapters, and the dialog that adds one. An adapter here is a version's record, as the routes give it.
const ADAPTERS_PER_PAGE = 50;
const SEARCH_DELAY_MS = 150;
const TIER_TONES = { device: "good", host: "accent" };
let pageStarts = []; // the `after` of each page that was turned to
let searchTimer;

const adapterPath = (selector) => `${ownRoute("adapters")}/${segment(selector)}`;
const ownerQuery = (tenant) => (user.admin ? { tenant } : {});

// Says whose adapter a change is about to affect.
function audience(tenant) {
  if (!user.admin) return "";
  return tenant ? ` for ${tenant}` : " for every tenant";
}

function nameBadges(adapter) {
  return [
    adapter.name_suspended && badge("suspended", "bad"),
    adapter.pinned && badge("pinned"),
    adapter.modality && badge(`for ${adapter.modality}`),
  ];
}

function servingSummary({ version, current, traffic, suspended_by }) {
  if (!current) return badge("only staged", "warning");
  if (!traffic) return together(`version ${version}`, suspended_by && badge("suspended", "bad"));
  const total = sum(Object.values(traffic));
  const shares = Object.entries(traffic).map(([served, weight]) => `version ${served}: ${finePercent(weight / total)}`);
  return together(shares.map((share) => badge(share, "warning")));
}

const ADAPTER_COLUMNS = [
  {
    title: "Name",
    cell: (adapter) => together(link(adapter.name, addressOf("adapters", { name: adapter.name })), nameBadges(adapter)),
  },
  { title: "Serving", cell: servingSummary },
  { title: "Tier", cell: ({ tier }) => badge(tier, TIER_TONES[tier]) },
  { title: "Rank", numeric: true, cell: ({ rank }) => rank },
  { title: "Size", numeric: true, cell: ({ size }) => byteSize(size) },
  { title: "Added", cell: ({ created }) => date(created) },
];

function registration({ files, source, subfolder, expert_layout, staged }) {
  const place = source.value.trim();
  if (Boolean(place) === Boolean(files.files.length)) throw new Error("Give either files or a source");
  const options = { staged: staged.checked };
  if (expert_layout.value) options.expert_layout = expert_layout.value.trim();
  if (place) return { json: { ...options, source: place, subfolder: subfolder.value.trim() || null } };
  if (subfolder.value) throw new Error("A subfolder is only for a source");
  const body = new FormData();
  for (const [name, value] of Object.entries(options)) body.append(name, value);
  for (const file of files.files) body.append(file.name, file);
  return { body };
}

// With `name`, it adds a version of that adapter.
function openUpload(tenant, name) {
  const sources = user.admin ? "a hub id, an S3 URL or a folder on the server" : "a public hub id";
  const staged = input("staged", { type: "checkbox", checked: Boolean(name) });
  openDialog({
    title: `${name ? `Add a version of ${name}` : "Add an adapter"}${audience(tenant)}`,
    verb: "Add",
    content: [
      !name && field("Name", input("adapter", { required: true })),
      !name && hint("If the name exists, this becomes its next version."),
      field("Files of a PEFT folder", input("files", { type: "file", multiple: true })),
      field("Or a source", input("source", { placeholder: sources })),
      make("details", {}, make("summary", {}, "More"),
        field("Subfolder of the source", input("subfolder")),
        field("Expert layout", input("expert_layout", { placeholder: "only if the server asks for one" })),
      ),
      tick("Stage it: it serves only once promoted or given a share", staged),
    ],
    async work(controls) {
      const path = adapterPath(name ?? controls.adapter.value.trim());
      const added = await send("PUT", path, { query: ownerQuery(tenant), ...registration(controls) });
      const outcome = `Version ${added.version} of ${added.name} is ${added.current ? "serving" : "staged"}`;
      await changed(outcome + audience(tenant), added.notices.join(". "));
    },
  });
}

const adaptersView = {
  section: "adapters",
  refreshSeconds: 5,
  enter() {
    pageStarts = [];
  },
  async load({ tenant }) {
    const search = $("adapter-search").value.trim();
    const query = { ...ownerQuery(tenant), search, after: pageStarts.at(-1), limit: ADAPTERS_PER_PAGE };
    return { search, ...(await get(ownRoute("adapters"), query)) };
  },
  draw({ search, data, has_more }, { tenant }) {
    $("adapters-title").textContent = `Adapters${audience(tenant)}`;
    $("add-adapter").onclick = () => openUpload(tenant);
    const textIfEmpty = search ? "No adapter's name contains that." : "There are no adapters here.";
    draw("adapter-list", [data, textIfEmpty], () => table(ADAPTER_COLUMNS, data, textIfEmpty));
    const starts = [...pageStarts];
    $("pager").hidden = !has_more && !starts.length;
    $("previous-page").disabled = !starts.length;
    $("previous-page").onclick = () => turnPage(starts.slice(0, -1));
    $("next-page").disabled = !has_more;
    $("next-page").onclick = () => turnPage([...starts, data.at(-1).name]);
  },
};

function turnPage(starts) {
  pageStarts = starts;
  refresh();
}

$("adapter-search").oninput = () => {
  clearTimeout(searchTimer);
  searchTimer = setTimeout(() => turnPage([]), SEARCH_DELAY_MS);
};
