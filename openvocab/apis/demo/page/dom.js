// Small helpers for the document. Text is only ever added as text.

export const $ = (id) => document.getElementById(id);

export function element(tag, ...children) {
  const made = document.createElement(tag);
  made.append(...children);
  return made;
}

export const counted = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;

/** Show a bar at a share from 0 to 1, or a moving one for null, or none for undefined. */
export function showProgress(bar, share) {
  bar.hidden = share === undefined;
  if (share) bar.value = share;
  else bar.removeAttribute("value");
}

/** Put a sentence in the status line. `progress` is as for `showProgress`. */
export function say(text, { progress, isError = false } = {}) {
  $("status").textContent = text;
  $("status").classList.toggle("error", isError);
  showProgress($("progress"), progress);
}

/** Outline xyxy boxes, in the photo's pixels, on top of it. */
export function outline(boxes, photo) {
  const marks = boxes.map(([x1, y1, x2, y2]) => {
    const mark = element("div");
    const shares = [y1 / photo.height, 1 - x2 / photo.width, 1 - y2 / photo.height, x1 / photo.width];
    mark.style.inset = shares.map((share) => `${100 * share}%`).join(" ");
    return mark;
  });
  $("marks").replaceChildren(...marks);
}
