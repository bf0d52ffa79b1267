const MOST_OFFERED = 40;
const MOST_ASKED = 6; // a browser opens no more connections to one server, so others would wait unseen
const chosen = new Set();
let models = [];
let asking = new AbortController();

function offerModels() {
  const matching = models.filter((name) => name.toLowerCase().includes($("model-filter").value.toLowerCase()));
  $("choices").replaceChildren(...[...new Set([...chosen, ...matching.slice(0, MOST_OFFERED)])].map((name) => {
    const onchange = () => chosen.delete(name) || chosen.add(name);
    return make("label", {}, make("input", { type: "checkbox", checked: chosen.has(name), onchange }), " ", name);
  }));
}

async function showPlayground() {
  models = (await get("v1/models")).data.map(({ id }) => id);
  for (const name of chosen) if (!models.includes(name)) chosen.delete(name);
  if (!chosen.size) models.slice(0, 4).forEach((name) => chosen.add(name));
  offerModels();
}

async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = "", part; !(part = await reader.read()).done; ) {
    const whole = (rest + part.value).split("\n\n");
    rest = whole.pop();
    for (const event of whole) if (event !== "data: [DONE]") yield JSON.parse(event.slice("data: ".length));
  }
}

async function answer(model, request, signal) {
  const [thought, text, foot] = ["thought", "answer", "quiet"].map((className) => make("div", { className }));
  $("answers").append(make("div", { className: "card" }, make("h3", {}, model), thought, text, foot));
  const start = performance.now();
  let first;
  try {
    for await (const { choices, usage, error } of events(await call("v1/chat/completions", { json: { ...request, model }, signal }))) {
      if (error) throw new Error(error.message);
      first ??= performance.now() - start;
      thought.append(choices[0]?.delta.reasoning ?? "");
      text.append(choices[0]?.delta.content ?? "");
      if (usage) foot.textContent = `${usage.completion_tokens} tokens, the first after ${number(first)} ms`;
    }
  } catch (error) {
    Object.assign(foot, { className: "failed", textContent: error.message });
  }
}

$("model-filter").oninput = offerModels;
$("picture").onchange = () => {
  const [file] = $("picture").files;
  $("preview").hidden = true;
  const reader = new FileReader();
  reader.onload = () => Object.assign($("preview"), { src: reader.result, hidden: false });
  if (file) reader.readAsDataURL(file);
};
$("ask").onsubmit = guarded(() => {
  if (!chosen.size || chosen.size > MOST_ASKED) throw new Error(`Choose 1 to ${MOST_ASKED} models`);
  notify("");
  asking.abort();
  asking = new AbortController();
  const pictures = $("preview").hidden ? [] : [{ type: "image_url", image_url: { url: $("preview").src } }];
  const request = {
    messages: [{ role: "user", content: [...pictures, { type: "text", text: $("prompt").value }] }],
    temperature: $("temperature").valueAsNumber,
    max_tokens: $("max-tokens").valueAsNumber,
    stream: true,
    stream_options: { include_usage: true },
  };
  $("answers").replaceChildren();
  for (const model of chosen) answer(model, request, asking.signal);
});
