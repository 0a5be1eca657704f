// Text reaches the page through textContent and value alone, so none of it is ever read as HTML.
const element = (id) => document.getElementById(id);
const percent = (share) => `${(100 * share).toFixed(1)}%`;

async function call(path, body) {
  const headers = { Authorization: `Bearer ${element("key").value}`, "Content-Type": "application/json" };
  const response = await fetch(path, body ? { method: "POST", headers, body: JSON.stringify(body) } : { headers });
  const answer = await response.json();
  if (response.status === 401) {
    element("key-label").hidden = false;
    throw new Error("Type the server's key.");
  }
  if (!response.ok) throw new Error(answer.error.message);
  return answer;
}

async function attempt(action) {
  for (const each of document.querySelectorAll(".result")) each.replaceChildren();
  try {
    await action();
  } catch (error) {
    element("status").textContent = error.message;
  }
}

// Wire a page up: `submit` runs for its form, and `describe` gets the model once the server lets us see it.
function start(submit, describe = () => {}) {
  async function load() {
    const [model] = (await call("v1/models")).data;
    document.title = element("model").textContent = model.id;
    describe(model);
  }
  element("form").addEventListener("submit", (event) => {
    event.preventDefault();
    attempt(submit);
  });
  element("key").addEventListener("change", () => attempt(load));
  attempt(load);
}
