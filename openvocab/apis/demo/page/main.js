// The page's state and controls. A tab's prompts, threshold and learned examples live here, and nowhere else.

import { $, element, say } from "./dom.js";
import { learnExample } from "./example.js";
import { Export } from "./export.js";
import { hideResult, showResult } from "./results.js";
import { ask, Photo } from "./server.js";

const FONT_SIZE = 13, MARGIN = 8; // CSS pixels
const MOST_DEVICE_PIXEL_RATIO = 2;
const NAMES_IN_PLACEHOLDER = 6;
const MILLISECONDS_BEFORE_PROGRESS = 300;

const model = await ask("model");
const learned = new Map(); // from a prompt to its learned part
let photo = null;
let prompts = ""; // as last submitted
let threshold = null; // null for the model's own
let isMarking = false;
let changes = 0; // counts them, to tell an answer that is out of date
let isDetecting = false;
let chosenFile = null;

const isEdited = () => $("prompts").value.trim() !== prompts;
const query = () => ({ model: model.identity, prompts, threshold, learned: Object.fromEntries(learned) });
const exported = new Export(model, () => (isEdited() ? null : query()));

/** Fit the photo into the room that it has, and give the size at which the server should draw it. */
function fitPhoto() {
  const { clientWidth, clientHeight } = $("result");
  const zoom = Math.min((clientWidth - 2 * MARGIN) / photo.width, (clientHeight - 2 * MARGIN) / photo.height);
  const [width, height] = [photo.width, photo.height].map((side) => Math.max(1, Math.round(side * zoom)));
  Object.assign($("frame").style, { width: `${width}px`, height: `${height}px` });
  const ratio = Math.min(Math.max(devicePixelRatio, 1), MOST_DEVICE_PIXEL_RATIO);
  return { width: Math.round(width * ratio), height: Math.round(height * ratio), font_size: Math.round(FONT_SIZE * ratio) };
}

function showPlainPhoto() {
  hideResult();
  if (photo) $("photo").src = photo.preview;
}

/** Bring the page in line with the state. */
function update() {
  changes += 1;
  exported.show();
  $("reset").hidden = threshold === null;
  $("change").disabled = $("mark").disabled = !photo;
  $("search").hidden = $("controls").hidden = isMarking;
  $("example").hidden = !isMarking;
  $("frame").classList.toggle("marking", isMarking);
  if (!photo) return;
  fitPhoto();
  if (isMarking || isEdited()) showPlainPhoto();
  if (isMarking) return;
  if (isEdited()) say("The prompts have changed. Press Enter or Detect to look for them.");
  else if (!isDetecting) detect();
}

/** Ask for results, one request at a time, until the latest state has its own. */
async function detect() {
  isDetecting = true;
  const isWanted = () => !isMarking && !isEdited();
  const subject = () => JSON.stringify({ ...query(), threshold: null }); // a drag shows every answer on its way
  const slow = setTimeout(() => isWanted() && say("Looking…", { progress: null }), MILLISECONDS_BEFORE_PROGRESS);
  for (let answered = null; answered !== changes && isWanted(); ) {
    const asked = changes, about = subject(), searched = photo;
    const answer = await photo.ask("detections", { query: query(), view: fitPhoto() }).catch((error) => ({ error }));
    if (!isWanted() || about !== subject() || searched !== photo) continue;
    clearTimeout(slow);
    if (answer.total) {
      showEmbedding(answer);
      continue;
    }
    answered = asked;
    if (answer.error) {
      showPlainPhoto();
      say(answer.error.message, { isError: true });
    } else showResult(answer, photo);
  }
  clearTimeout(slow);
  isDetecting = false;
}

function showEmbedding({ done, total }) {
  const hint = prompts ? "" : " Or type your own.";
  const count = `${done.toLocaleString("en")} of ${total.toLocaleString("en")}`;
  if (done === total) say("Looking…", { progress: null });
  else say(`Preparing the prompts (only once): ${count}.${hint}`, { progress: done / total });
}

function submit() {
  if (isEdited()) showPlainPhoto();
  prompts = $("prompts").value.trim();
  if (photo) say("Looking…", { progress: null });
  update();
}

async function open(file) {
  if (!file) return;
  if (isMarking) $("cancel").click();
  chosenFile = file;
  say(`Opening ${file.name}…`, { progress: null });
  const opened = await Photo.of(file).catch((error) => error);
  if (file !== chosenFile) return;
  if (opened instanceof Error) return say(opened.message, { isError: true });
  photo = opened;
  $("drop").hidden = true;
  $("frame").hidden = false;
  showPlainPhoto();
  submit();
}

function setThreshold(value, typedIn) {
  threshold = value;
  for (const input of [$("slider"), $("number")]) if (input !== typedIn) input.value = value ?? model.score_thr;
  update();
}

async function markExample() {
  isMarking = true;
  update();
  const example = await learnExample(photo);
  isMarking = false;
  if (example) {
    learned.set(example.name, example.part);
    const typed = $("prompts").value.trim();
    const isTyped = typed.split(",").some((each) => each.trim().toLowerCase() === example.name.toLowerCase());
    if (!isTyped) $("prompts").value = typed ? `${typed}, ${example.name}` : example.name;
    showLearned();
  }
  submit();
}

function showLearned() {
  const chips = [...learned.keys()].map((name) => {
    const forget = Object.assign(element("button", "Forget"), { className: "link", ariaLabel: `Forget ${name}` });
    forget.onclick = () => {
      learned.delete(name);
      showLearned();
      submit();
    };
    return element("li", element("small", "Learned"), element("bdi", name), forget);
  });
  $("learned").replaceChildren(...chips);
}

$("search").onsubmit = (event) => {
  event.preventDefault();
  submit();
  if (!photo) say("Choose a photo first. It will be searched as soon as it opens.", { isError: true });
};
$("prompts").oninput = update;
$("slider").oninput = () => setThreshold($("slider").valueAsNumber);
// What is typed may be on its way to a valid number, as "0." is. It is corrected only when the field is left.
$("number").oninput = ({ target }) => {
  if (target.valueAsNumber >= target.min && target.valueAsNumber <= target.max) setThreshold(target.valueAsNumber, target);
};
$("number").onchange = ({ target }) =>
  setThreshold(target.value ? Math.min(Math.max(target.valueAsNumber, target.min), target.max) : threshold);
$("reset").onclick = () => setThreshold(null);
$("mark").onclick = markExample;
$("export").onclick = () => {
  if (isEdited()) submit();
  exported.start();
};

$("drop").onclick = $("change").onclick = () => $("file").click();
$("file").onchange = ({ target }) => {
  open(target.files[0]);
  target.value = ""; // so that the same file can be chosen again
};
document.onpaste = (event) => open(event.clipboardData.files[0]);
document.ondragover = document.ondragleave = document.ondrop = (event) => {
  if (!event.dataTransfer.types.includes("Files")) return;
  event.preventDefault();
  $("result").classList.toggle("dropping", event.type === "dragover");
  if (event.type === "drop") open(event.dataTransfer.files[0]);
};
new ResizeObserver(update).observe($("result"));

const own = model.classes.slice(0, NAMES_IN_PLACEHOLDER).join(", ");
const otherwise = own ? "the model's own classes" : `${model.default_count.toLocaleString("en")} everyday things`;
$("model").textContent = model.name;
$("prompts").placeholder = own || "such as: dog, red umbrella";
$("mark").hidden = model.is_export;
say(`Choose a photo. Without prompts, it is searched for ${otherwise}.`);
setThreshold(null);
