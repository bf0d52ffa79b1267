// Buttons, dialogs and notices. A control is disabled while its work runs, and its outcome is always on screen.
const NOTICE_SECONDS = 8;
let noticeTimer;
let noticeIsOfOutage = false;

// With the tone "caution" or "failed", it stays until it is dismissed or replaced.
function notify(text, tone = "") {
  clearTimeout(noticeTimer);
  noticeIsOfOutage = false;
  $("notice-text").textContent = text;
  $("notice").hidden = !text;
  $("notice").className = tone;
  if (!tone) noticeTimer = setTimeout(() => ($("notice").hidden = true), 1000 * NOTICE_SECONDS);
}

function notifyFailure(error) {
  notify(error.message, "failed");
  noticeIsOfOutage = error instanceof NoAnswer;
}

function dismissOutageNotice() {
  if (noticeIsOfOutage) notify("");
}

function button(text, work, className = "") {
  const element = make("button", { type: "button", className }, text);
  element.onclick = async () => {
    try {
      const running = work();
      element.disabled = running instanceof Promise;
      await running;
    } catch (error) {
      notifyFailure(error);
    } finally {
      element.disabled = false;
    }
  };
  return element;
}

// Reports a change, once the page shows it. `warning` is what the server had to add.
async function changed(text, warning) {
  await refresh();
  notify(warning ? `${text}. ${warning}` : text, warning ? "caution" : "");
}

const input = (name, properties = {}) => make("input", { name, autocomplete: "off", ...properties });
const field = (title, control) => make("label", { className: "field" }, make("span", {}, title), control);
const tick = (title, control) => make("label", { className: "tick" }, control, title);
const hint = (text) => make("p", { className: "quiet" }, text);

function select(name, valuesByTitle) {
  const options = Object.entries(valuesByTitle).map(([title, value]) => make("option", { value }, title));
  return make("select", { name }, options);
}

// Opens a form over the page. `work` gets its controls by name; if it fails, the form stays open and says why.
function openDialog({ title, content, verb, danger = false, work, dismiss = "Cancel" }) {
  const failure = make("p", { className: "failed", role: "alert", hidden: true });
  const submit = verb && make("button", { className: danger ? "danger filled" : "primary" }, verb);
  const foot = make("footer", {}, failure, button(dismiss, () => dialog.close()), submit);
  const controls = make("fieldset", {}, make("h2", {}, title), ...content, foot);
  const form = make("form", {}, controls);
  const dialog = make("dialog", { ariaLabel: title, onclose: () => dialog.remove() }, form);
  dialog.oncancel = () => !controls.disabled;
  form.onsubmit = async (event) => {
    event.preventDefault();
    if (!submit) return; // Enter in a field submits even a form that has no such button
    controls.disabled = true;
    failure.hidden = true;
    submit.classList.add("waiting");
    try {
      await work(form.elements);
      dialog.close();
    } catch (error) {
      failure.textContent = error.message;
      failure.hidden = false;
      if (!dialog.open) notifyFailure(error);
    } finally {
      controls.disabled = false;
      submit.classList.remove("waiting");
    }
  };
  document.body.append(dialog);
  dialog.showModal();
}

// A button that asks before it acts.
function confirmingButton(verb, { title, text, work, danger = false }) {
  const open = () => openDialog({ title, content: [make("p", {}, text)], verb, danger, work });
  return button(verb, open, danger ? "danger" : "");
}

// The second click of a double click would repeat an action, or hit whatever has taken the first button's place.
addEventListener("click", (event) => {
  if (event.detail > 1 && event.target.closest("button:not(.repeatable)")) {
    event.preventDefault();
    event.stopPropagation();
  }
}, { capture: true });

$("dismiss").onclick = () => notify("");
