// Requests to the server. It keeps nothing of a tab's but its photo and its jobs, and those only for a while.

const POLL_MILLISECONDS = 250;
const EXPIRED = 410, TOO_LARGE = 413;

/** Give the JSON answer to a GET, or to a POST of `body`. A failure is an Error with a sentence for the user. */
export async function ask(path, body) {
  const options = body && { method: "POST", body: body instanceof Blob ? body : JSON.stringify(body) };
  const response = await fetch(`api/${path}`, options).catch(() => {
    throw new Error("The demo does not answer. Check that it is still running in its terminal, and try again.");
  });
  if (response.ok) return response.json();
  const message = response.status === TOO_LARGE ? "The file is too large. Choose a smaller one." : await response.text();
  throw Object.assign(new Error(message), { isExpired: response.status === EXPIRED });
}

/** Wait for a job to end, and give its result. `onProgress` gets its state meanwhile. */
export async function finish(job, onProgress) {
  for (;;) {
    const state = await ask(`jobs/${job}`);
    if (state.error) throw new Error(state.error);
    if (state.result) return state.result;
    onProgress(state);
    await new Promise((resolve) => setTimeout(resolve, POLL_MILLISECONDS));
  }
}

/** A photo that the server has decoded. The page keeps its bytes, to send them again if the server has dropped it. */
export class Photo {
  static async of(file) {
    const bytes = await file.arrayBuffer().catch(() => {
      throw new Error(`${file.name} can't be read. Choose an image file.`);
    });
    const photo = Object.assign(new Photo(), { name: file.name, content: new Blob([bytes]) });
    await photo.upload();
    return photo;
  }

  /** Sets `key`, `width`, `height`, and `preview`, which any browser can show. */
  async upload() {
    Object.assign(this, await ask(`photos?name=${encodeURIComponent(this.name)}`, this.content));
  }

  async ask(action, body) {
    const attempt = () => ask(`photos/${this.key}/${action}`, body);
    return attempt().catch((error) => (error.isExpired ? this.upload().then(attempt) : Promise.reject(error)));
  }
}
