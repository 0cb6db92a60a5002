// Marking example boxes on the photo, and having the server learn a prompt from them.

import { $, counted, outline, say } from "./dom.js";
import { finish } from "./server.js";

const LEAST_DRAG = 6; // CSS pixels; anything less is a click

/** Let the user mark and name examples. Gives the prompt's `name` and its learned `part`, or null if cancelled. */
export function learnExample(photo) {
  const frame = $("frame"), boxes = [], ended = new AbortController();
  const on = (target, type, listener) => target.addEventListener(type, listener, { signal: ended.signal });
  let start = null, isLearning = false;

  function show() {
    outline(boxes, photo);
    $("undo").disabled = isLearning || !boxes.length;
    $("learn").disabled = isLearning;
  }

  function instruct() {
    show();
    say(boxes.length
      ? `${counted(boxes.length, "example")} marked. Mark more if you like, name the thing, and press Find more like it.`
      : "Drag a tight box around the thing on the photo.");
  }

  /** The box from where the drag started to the pointer, in the photo's pixels. */
  function dragged(event) {
    const { left, top, width, height } = frame.getBoundingClientRect();
    const span = (ends, origin, shown, full) =>
      ends.map((end) => Math.min(Math.max((end - origin) / shown, 0), 1) * full).sort((a, b) => a - b);
    const [x1, x2] = span([start.clientX, event.clientX], left, width, photo.width);
    const [y1, y2] = span([start.clientY, event.clientY], top, height, photo.height);
    return [x1, y1, x2, y2];
  }

  on(frame, "pointerdown", (event) => {
    if (isLearning || event.button) return;
    start = event;
    frame.setPointerCapture(event.pointerId);
  });
  on(frame, "pointermove", (event) => start && outline([...boxes, dragged(event)], photo));
  on(frame, "pointerup", (event) => {
    if (!start) return;
    const box = dragged(event), least = (LEAST_DRAG * photo.width) / frame.clientWidth;
    if (box[2] - box[0] >= least && box[3] - box[1] >= least) boxes.push(box);
    start = null;
    instruct();
  });
  on($("undo"), "click", () => {
    boxes.pop();
    instruct();
  });

  return new Promise((resolve) => {
    function end(learned) {
      ended.abort();
      outline([], photo);
      resolve(learned);
    }

    on($("cancel"), "click", () => end(null));
    on($("example"), "submit", async (event) => {
      event.preventDefault();
      const tell = (...what) => ended.signal.aborted || say(...what);
      isLearning = true;
      show();
      try {
        const job = await photo.ask("examples", { name: $("example-name").value, boxes });
        const learned = await finish(job, ({ is_waiting, progress, seconds }) =>
          tell(is_waiting ? "Waiting for an export or another example to finish…" : `Learning the example… ${seconds} s`, { progress }));
        if (!ended.signal.aborted) end(learned);
      } catch (error) {
        tell(error.message, { isError: true });
        isLearning = false;
        if (!ended.signal.aborted) show();
      }
    });
    $("example-name").value = "";
    instruct();
  });
}
