// Return the input as texts and marks. A span counts code points, where a string's own indices count UTF-16 units.
function marked(input, spans) {
  const letters = Array.from(input);
  const pieces = [];
  let position = 0;
  for (const { field, start, end, confidence } of spans.toSorted((a, b) => a.start - b.start)) {
    if (start < position) continue;
    const mark = document.createElement("mark");
    mark.textContent = letters.slice(start, end).join("");
    mark.dataset.field = `${field} ${percent(confidence)}`;
    pieces.push(letters.slice(position, start).join(""), mark);
    position = end;
  }
  return [...pieces, letters.slice(position).join("")];
}

async function answer() {
  const { input, value, confidence, sure, spans } = await call("v1/predict", { input: element("text").value });
  element("answer").textContent = typeof value === "string" ? value : JSON.stringify(value, null, 2);
  element("spans").replaceChildren(...(spans.length ? marked(input, spans) : []));
  element("status").textContent = `${sure ? "Sure" : "Unsure"}, with a confidence of ${percent(confidence)}`;
}

start(answer);
