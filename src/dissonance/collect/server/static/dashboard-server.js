// The dashboard's requests. The secret stays in this tab, and is sent only in a header.

export const baseUrl = new URL(".", location.href).href;

/** The page sets `onChange` to redraw, and `onUnauthorized` to ask for the secret again. */
export const session = { secret: "", onChange: async () => {}, onUnauthorized: () => {} };

export class NetworkError extends Error {}

export async function sendRequest(name, body = {}) {
  const response = await fetch(`api/dashboard/${name}`, {
    method: "POST",
    headers: { Authorization: `Bearer ${session.secret}` },
    body: JSON.stringify(body),
  }).catch(() => {
    throw new NetworkError("The server cannot be reached.");
  });
  if (response.status === 401) session.onUnauthorized();
  if (!response.ok) {
    const reply = await response.json().catch(() => ({}));
    throw new Error(reply.error ?? `The server answered with error ${response.status}.`);
  }
  return response;
}

export const fetchJson = async (name, body) => (await sendRequest(name, body)).json();

/** A request that changes the study. The page is up to date when it returns. */
export async function sendCommand(name, body) {
  const reply = await fetchJson(name, body);
  await session.onChange();
  return reply;
}

/** Open a task, or the marking of gold, in a tab of its own. */
export async function openPreview(task, images = []) {
  const { token } = await fetchJson("preview", { task, images });
  if (!open(`${baseUrl}#${token}`)) location.assign(`${baseUrl}#${token}`);
}

/** The study's address for other people, which is not this page's if that was opened on the server itself. */
export function getPublicUrl(data) {
  const onServer = ["127.0.0.1", "[::1]", "localhost"].includes(location.hostname);
  return onServer && data.address ? data.address : baseUrl;
}
