// Sends one prompt to several models, and shows their answers side by side.
const MOST_ASKED = 6;
const MOST_STREAMS = 5; // a browser opens six connections to a server, and the rest of the page needs one
const chosen = new Set();
let models = [];
let modelsTenant = null;
let asking = new AbortController();

// Typing `name@version` offers that version, which is how a staged one is tried.
function offerModels() {
  const typed = $("model-search").value.trim();
  const matching = models.filter((name) => name.toLowerCase().includes(typed.toLowerCase()));
  const offered = new Set([...chosen, ...(/.@\d+$/.test(typed) ? [typed] : []), ...matching]);
  const choices = document.createDocumentFragment();
  for (const name of offered) {
    const onchange = () => chosen.delete(name) || chosen.add(name);
    choices.append(tick(name, make("input", { type: "checkbox", checked: chosen.has(name), onchange })));
  }
  $("choices").replaceChildren(choices);
  $("model-count").textContent = `${typed ? `${number(matching.length)} of ` : ""}${counted(models.length, "model")}`;
}

async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  while (true) {
    const { done, value } = await reader.read().catch(() => ({ done: true })); // the caller notices a missing end
    if (done) return;
    const whole = (rest + value).split("\n\n");
    rest = whole.pop();
    for (const event of whole) if (event.startsWith("data: {")) yield JSON.parse(event.slice("data: ".length));
  }
}

function answerCard(model) {
  const card = {
    model,
    title: make("h3", {}, model),
    thought: make("div", { className: "thought" }),
    text: make("div", { className: "answer" }),
    foot: make("div", { className: "foot quiet waiting" }, "Waiting for another answer to end"),
  };
  $("answers").append(make("div", { className: "card" }, card.title, card.thought, card.text, card.foot));
  return card;
}

// Returns what the card's foot says once the answer has ended.
async function streamAnswer({ model, title, thought, text, foot }, request, options) {
  foot.textContent = "Waiting for the first token";
  const start = performance.now();
  const response = await call("v1/chat/completions", { method: "POST", json: { ...request, model }, ...options });
  let firstToken;
  let finishReason;
  for await (const { choices, usage, adapters, error } of events(response)) {
    if (error) throw new Error(error.message);
    const [choice] = choices;
    finishReason ??= choice?.finish_reason;
    if (!firstToken && (choice?.delta.content || choice?.delta.reasoning || finishReason)) {
      firstToken = (performance.now() - start) / 1000;
      foot.textContent = "Answering";
      const answering = adapters?.find((adapter) => adapter.name === model);
      if (answering) title.append(quiet(`@${answering.version}`));
    }
    if (choice?.delta.reasoning) thought.append(choice.delta.reasoning);
    if (choice?.delta.content) text.append(choice.delta.content);
    if (usage) {
      const summary = `${counted(usage.completion_tokens, "token")}, the first after ${orDash(firstToken, duration)}`;
      return together(finishReason === "length" && badge("Cut at the token limit", "warning"), summary);
    }
  }
  throw new Error("The connection closed before the answer ended");
}

async function answerInTurn(queue, request, options) {
  while (queue.length) {
    const card = queue.shift();
    const ending = await streamAnswer(card, request, options).catch((error) => {
      if (options.signal.aborted) return badge("Stopped", "warning");
      return make("span", { className: "failed" }, error.message);
    });
    card.foot.replaceChildren(ending);
    card.foot.classList.remove("waiting");
  }
}

async function askModels(event) {
  event.preventDefault();
  if (!chosen.size || chosen.size > MOST_ASKED) return notify(`Choose 1 to ${MOST_ASKED} models`, "failed");
  notify("");
  const prompt = $("prompt").value;
  const image = { type: "image_url", image_url: { url: $("preview").src } };
  const request = {
    messages: [{ role: "user", content: $("preview").hidden ? prompt : [image, { type: "text", text: prompt }] }],
    temperature: $("temperature").valueAsNumber,
    max_tokens: $("max-tokens").valueAsNumber,
    stream: true,
    stream_options: { include_usage: true },
  };
  asking = new AbortController();
  const options = { signal: asking.signal, actAs: modelsTenant };
  $("answers").replaceChildren();
  const queue = [...chosen].map(answerCard);
  $("answers").scrollIntoView({ block: "nearest" });
  $("send").disabled = true;
  $("stop").disabled = false;
  await Promise.all(Array.from({ length: MOST_STREAMS }, () => answerInTurn(queue, request, options)));
  $("send").disabled = false;
  $("stop").disabled = true;
}

function previewImage() {
  const [file] = $("picture").files;
  $("preview").hidden = true;
  $("no-picture").hidden = !file;
  if (!file) return;
  const reader = new FileReader();
  reader.onload = () => Object.assign($("preview"), { src: reader.result, hidden: false });
  reader.readAsDataURL(file);
}

const playgroundView = {
  section: "playground",
  enter({ tenant, models: wanted }) {
    if (wanted || tenant !== modelsTenant) {
      asking.abort();
      $("answers").replaceChildren();
      chosen.clear();
    }
    for (const name of wanted?.split(",") ?? []) chosen.add(name);
    modelsTenant = tenant;
  },
  async load({ tenant }) {
    if (tenant) await get(tenantPath(tenant)); // a mistyped id may not even be valid in a header
    return (await get("v1/models", {}, { actAs: tenant })).data.map(({ id }) => id);
  },
  draw(names, { tenant }) {
    models = names;
    $("playground-tenant").textContent = user.admin ? `as the tenant ${tenant || "default"}, which is billed` : "";
    for (const name of chosen) if (!name.includes("@") && !models.includes(name)) chosen.delete(name);
    if (!chosen.size) models.slice(0, 4).forEach((name) => chosen.add(name));
    offerModels();
  },
};

$("ask").onsubmit = askModels;
$("stop").onclick = () => asking.abort();
$("model-search").oninput = offerModels;
$("model-search").onkeydown = (event) => event.key !== "Enter"; // which would send the prompt
$("picture").onchange = previewImage;
$("no-picture").onclick = () => {
  $("picture").value = "";
  previewImage();
};
