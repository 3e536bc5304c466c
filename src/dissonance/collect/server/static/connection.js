// Requests to the server, retried until it responds.

const SLOW_MS = 2000;
const TIMEOUT_MS = 10_000;
const MAX_ACTIONS_PER_MESSAGE = 100;

export const sleep = (ms) => new Promise((resolve) => setTimeout(resolve, ms));

const readJson = (response) => response.json();

/** A rejection that a retry would not change. */
export class RequestRejectedError extends Error {
  constructor(reply) {
    super(reply.error);
    this.page = reply.page;
  }
}

export class Connection {
  token = "";
  step = 0;
  #queue = [];
  #signals = [];
  #sending = null;
  #delayedRequests = new Set();
  #actionAborter = new AbortController();

  /** `onStatus` receives "slow" or "offline" while a request waits or fails, and "" once all have succeeded. */
  constructor(onStatus) {
    this.onStatus = onStatus;
  }

  get hasUnsavedActions() {
    return this.#sending !== null;
  }

  /** Once `abortSignal` is aborted, this throws RequestRejectedError instead of making another attempt. */
  async request(path, body, { read = readJson, token = this.token, keepalive = false, abortSignal } = {}) {
    const headers = { Authorization: `Bearer ${token}`, "Content-Type": "application/json" };
    const options = { method: body ? "POST" : "GET", headers, body: JSON.stringify(body), keepalive };
    const progress = { failures: 0 };
    const markDelayed = () => {
      this.#delayedRequests.add(progress);
      this.#reportStatus();
    };
    const timer = setTimeout(markDelayed, SLOW_MS);
    let timeout = TIMEOUT_MS;
    try {
      for (;;) {
        if (abortSignal?.aborted) throw new RequestRejectedError({ error: "The request was aborted." });
        try {
          const response = await fetch(`api/${path}`, { ...options, signal: AbortSignal.timeout(timeout) });
          if (response.ok) return await read(response);
          const reply = await response.json();
          if (reply.page || response.status === 400) throw new RequestRejectedError(reply);
        } catch (error) {
          if (error instanceof RequestRejectedError) throw error;
          // The timeout grows, so that a large image eventually loads on a slow connection.
          if (["TimeoutError", "AbortError"].includes(error.name)) timeout += TIMEOUT_MS;
        }
        if (++progress.failures >= 2) markDelayed();
        await sleep(Math.min(150 * 2 ** progress.failures, 3000) * (0.5 + Math.random() / 2));
      }
    } finally {
      clearTimeout(timer);
      if (this.#delayedRequests.delete(progress)) this.#reportStatus();
    }
  }

  #reportStatus() {
    const delayed = [...this.#delayedRequests];
    if (delayed.some(({ failures }) => failures)) this.onStatus("offline");
    else this.onStatus(delayed.length ? "slow" : "");
  }

  /** A decoded image, with `frame` (left, top, and the whole's width and height) if it is a piece. */
  fetchImage(position, part, number = 0) {
    const read = async (response) => {
      const image = new Image();
      image.alt = "";
      image.draggable = false;
      image.src = URL.createObjectURL(await response.blob());
      await image.decode().finally(() => URL.revokeObjectURL(image.src));
      image.frame = response.headers.get("X-Frame")?.split(",").map(Number);
      return image;
    };
    return this.request(`picture/${position}/${part}/${number}`, undefined, { read });
  }

  /** Queue a quality signal, which is sent with the next action. */
  addSignal(name) {
    if (this.#signals.length < 100) this.#signals.push(name);
  }

  /** Queue an action. Resolves to the server's view once everything queued is stored, or rejected as stale. */
  send(action) {
    this.#queue.push(action);
    return (this.#sending ??= this.#drain());
  }

  /** Send no more of the queued actions. */
  abortActions() {
    this.#actionAborter.abort();
  }

  async #drain() {
    try {
      let view;
      do {
        const key = crypto.getRandomValues(new Uint32Array(3)).join("-");
        const actions = this.#queue.splice(0, MAX_ACTIONS_PER_MESSAGE);
        const message = { step: this.step, key, actions, signals: this.#signals.splice(0) };
        view = await this.request("act", message, { abortSignal: this.#actionAborter.signal });
        this.step = view.step;
      } while (this.#queue.length && !view.stale); // What followed a dropped action is stale too.
      return view;
    } finally {
      this.#queue = [];
      this.#sending = null;
    }
  }
}
