// The export, which is on offer only while it is what the page shows.

import { $, showProgress } from "./dom.js";
import { ask, finish } from "./server.js";

export class Export {
  /** `model` is the server's description. `current` gives the page's query, or null while the words are being edited. */
  constructor(model, current) {
    Object.assign(this, { model, current, made: null });
    $("download").addEventListener("click", (event) => event.isTrusted && this.download(event));
  }

  /** Ask the server to export the current query, and wait for it. */
  async start() {
    const query = this.current();
    const made = (this.made = { query: JSON.stringify(query), state: { seconds: 0 } });
    this.show();
    try {
      made.job = await ask("exports", query);
      made.file = await finish(made.job, (state) => {
        made.state = state;
        this.show();
      });
    } catch (error) {
      made.error = error.message;
    }
    this.show();
  }

  /** Check first that the file is still there: a browser would save the error in its place. */
  async download(event) {
    event.preventDefault();
    const made = this.made;
    try {
      await ask(`jobs/${made.job}`);
      $("download").click();
    } catch (error) {
      made.error = error.isExpired ? "The server no longer has that file. Export again." : error.message;
      this.show();
    }
  }

  show() {
    const { made, model } = this;
    const isRunning = Boolean(made && !made.file && !made.error);
    const isCurrent = made?.query === JSON.stringify(this.current());
    const isOffered = Boolean(isCurrent && made.file && !made.error);
    $("export").disabled = isRunning;
    $("export").hidden = $("offer").hidden = model.is_export;
    $("export-status").textContent = this.sentence(isRunning, isCurrent);
    $("export-status").classList.toggle("error", Boolean(isCurrent && made.error));
    showProgress($("export-progress"), isRunning ? null : undefined);
    $("download").hidden = !isOffered;
    if (isOffered) {
      $("download").href = `api/jobs/${made.job}/model.onnx`;
      $("download").textContent = `Download model.onnx (${made.file.megabytes} MB)`;
    }
  }

  sentence(isRunning, isCurrent) {
    const { made, model } = this;
    if (isRunning) {
      const doing = made.state.is_waiting ? "Waiting for another export or example to finish…" : `Exporting… ${made.state.seconds} s.`;
      return `${doing} ${isCurrent ? model.export_cost : "It has the earlier prompts and threshold."}`;
    }
    if (made && isCurrent) return made.error ?? ["It has these prompts and this threshold.", ...made.file.warnings].join(" ");
    if (made?.file) return "The prompts or the threshold have changed since the export. Export again for a file that matches.";
    return `Export makes an ONNX file with these prompts and this threshold. ${model.export_cost}`;
  }
}
