// Showing what the server found.

import { $, counted, element, outline, say } from "./dom.js";

const MOST_CLASSES_WITHOUT_DETECTIONS = 20;

export function hideResult() {
  $("found").hidden = $("warning").hidden = $("own-thresholds").hidden = true;
}

/** Show a result of the server's `detect` for a photo. */
export function showResult(result, photo) {
  const { classes, detections } = result;
  const listed = classes.filter((each) => each.count || classes.length <= MOST_CLASSES_WITHOUT_DETECTIONS);
  $("photo").src = result.image;
  $("classes").replaceChildren(...listed.map(chip));
  $("rows").replaceChildren(...detections.map((each) => row(each, classes[each.label].name, photo)));
  $("found").hidden = false;
  $("own-thresholds").hidden = classes.every((each) => each.own_threshold === null);
  $("warning").hidden = !result.warning;
  $("warning").textContent = result.warning;
  outline([], photo);
  say(summary(result));
}

function summary({ classes, detections, best_score, is_cut_off }) {
  const among = `for ${counted(classes.length, "prompt")}`;
  if (is_cut_off) return `Showing the best ${detections.length} detections ${among}. Raise the threshold for fewer.`;
  if (detections.length) return `Found ${counted(detections.length, "object")} ${among}.`;
  if (best_score === null) return `Nothing found ${among}. Try other words.`;
  return `Nothing found above the threshold. The best score is ${best_score.toFixed(3)}.`;
}

function chip({ name, colour, count, own_threshold }) {
  const dot = element("i");
  dot.style.background = colour;
  const detail = own_threshold === null ? `${count}` : `${count} above ${+own_threshold.toFixed(3)}`;
  return element("li", dot, element("bdi", name), element("small", detail));
}

function row({ score, box }, name, photo) {
  const cells = [name, score.toFixed(3), box.map(Math.round).join(", ")];
  const made = element("tr", ...cells.map((text) => element("td", text)));
  made.onmouseenter = () => outline([box], photo);
  made.onmouseleave = () => outline([], photo);
  return made;
}
