function describe(model) {
  element("question").value ||= model.question;
  element("options").value ||= model.options.join("\n");
}

async function decide() {
  const options = element("options").value.split("\n").map((line) => line.trim()).filter(Boolean);
  const criteria = Object.fromEntries(options.map((option) => [option, null]));
  const asked = { type: "choice", instructions: element("question").value, criteria };
  const { answers } = await call("v1/systemone", { state: element("state").value, questions: { asked } });
  const { choice, confidence, probabilities } = answers.asked;
  element("status").textContent = `${choice}, with a confidence of ${percent(confidence)}`;
  element("probabilities").replaceChildren();
  for (const [option, share] of Object.entries(probabilities).sort((a, b) => b[1] - a[1])) {
    const row = element("probabilities").insertRow();
    row.insertCell().textContent = option;
    row.insertCell().append(Object.assign(document.createElement("progress"), { value: share }));
    row.insertCell().textContent = percent(share);
  }
}

start(decide, describe);
