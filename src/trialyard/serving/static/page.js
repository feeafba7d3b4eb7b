// Builds a form from the OpenAPI schema, and shows the answer to it.

const MOST_CLASSES = 10;
const USUAL_LEVEL = 0.9; // of a prediction interval, where the server has no default

const find = selector => document.querySelector(selector);

function element(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

function field(name, input, ...more) {
  find("#fields").append(element("label", {}, name, input), ...more);
  return input;
}

const rounded = number => Number(number.toPrecision(6));
const asJson = body => ({ body, headers: { "Content-Type": "application/json" } });

/** Adds the fields, and returns a function that gives the request. */
function buildForm(bodies) {
  if (bodies["image/*"]) {
    const input = field("Image", element("input", { type: "file", name: "image", accept: "image/*", required: true }));
    return () => ({ body: new FormData(input.form) });
  }
  const columns = bodies["application/json"].schema.items.properties;
  if (!columns) {
    const input = field("Numbers, as a JSON list", element("textarea", { rows: 6, required: true }));
    return () => asJson(`[${input.value}]`);
  }
  const inputs = Object.entries(columns).map(([name, { description = "number", examples = [] }], at) => {
    const input = element("input", { value: examples[0] ?? "", placeholder: description });
    input.setAttribute("list", `examples-${at}`);
    const options = examples.map(value => element("option", { value }));
    return [name, field(name, input, element("datalist", { id: `examples-${at}` }, ...options))];
  });
  return () => asJson(JSON.stringify([Object.fromEntries(inputs.map(([name, input]) => [name, input.value]))]));
}

function show({ predictions = [""], probabilities = [{}], lower, upper, notes = [], error = "" }) {
  const [prediction] = predictions;
  const isAmount = typeof prediction === "number" && !Object.keys(probabilities[0]).length;
  find("#prediction").textContent = isAmount ? rounded(prediction) : prediction;
  find("#interval").textContent = lower ? `${rounded(100 * level)}% prediction interval: ${rounded(lower[0])} to ${rounded(upper[0])}` : "";
  find("#target").textContent = prediction === "" ? "" : `Predicted ${target ?? (isAmount ? "value" : "class")}`;
  find("#notes").replaceChildren(...notes.map(text => element("p", {}, text)));
  find("#error").textContent = error;
  const likeliest = Object.entries(probabilities[0]).sort((a, b) => b[1] - a[1]).slice(0, MOST_CLASSES);
  find("#chances").replaceChildren(
    ...likeliest.map(([label, value]) =>
      element("div", {}, element("span", {}, label), element("progress", { value }), `${(100 * value).toFixed(1)}%`),
    ),
  );
}

const schema = await (await fetch("openapi.json")).json();
document.title = find("h1").textContent = schema.info.title;
const operation = schema.paths["/predict"].post;
const target = operation["x-target"];
const interval = operation.parameters?.find(({ name }) => name === "interval");
const level = interval && (interval.schema.default ?? USUAL_LEVEL);
find("#about").textContent = target ? `This model predicts ${target}.` : "";
const request = buildForm(operation.requestBody.content);

// An answer is shown only beside the input that it is for.
let latest = new AbortController();
function forget() {
  latest.abort();
  latest = new AbortController();
  show({});
}

find("form").addEventListener("input", forget);
find("form").addEventListener("submit", async event => {
  event.preventDefault();
  forget();
  const { signal } = latest;
  const answer = await fetch(level ? `predict?interval=${level}` : "predict", { method: "POST", signal, ...request() })
    .then(response => response.json())
    .catch(() => ({ error: "The server did not answer." }));
  if (!signal.aborted) {
    show(answer);
    find("section").scrollIntoView({ block: "nearest" });
  }
});
