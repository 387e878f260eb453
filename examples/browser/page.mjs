// The export in examples/model, under onnxruntime-web. `make page` serves it.
import * as ort from "./node_modules/onnxruntime-web/dist/ort.wasm.min.mjs";
import { decodePng, Model, NOTICE } from "../host.mjs";

const $ = (selector) => document.querySelector(selector);
const element = (tag, properties, ...children) => {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
};
const row = (name, control, value) =>
  element("label", { className: "row" }, name, control, element("output", {}, value));
const sentences = (text) => text.split(/(?<=\.) /).filter(Boolean);

const TITLES = {
  bleu1: "Wording (BLEU-1)",
  bleu2: "Wording (BLEU-2)",
  bleu3: "Wording (BLEU-3)",
  bleu4: "Wording (BLEU-4)",
  rouge_l: "Wording (ROUGE-L)",
  f1: "Findings (F1)",
  abnormal_f1: "Findings (abnormal F1)",
  precision: "Findings (precision)",
  recall: "Findings (recall)",
  radcliq: "RadCliQ",
};

let model, weights;
let views = null; // of the study on show
let drafts = []; // its present draft, and the other one before that
let queue = Promise.resolve();
let waiting = 0;

/** Run tasks one at a time, as a session must. After a failure no draft stays beside the message. */
function enqueue(task) {
  waiting++;
  $("main").ariaBusy = true;
  queue = queue
    .then(task)
    .catch((error) => {
      for (const part of ["#report", "#warnings"]) $(part).replaceChildren();
      $("#probabilities").hidden = true;
      Object.assign($("#error"), { hidden: false, textContent: error.message });
    })
    .finally(() => ($("main").ariaBusy = --waiting > 0));
}

async function read(name) {
  const response = await fetch(`../model/${name}`, { cache: "no-cache" });
  if (!response.ok) throw new Error(`the export's ${name} is missing; serve this page with: make page MODEL=FOLDER`);
  return new Uint8Array(await response.arrayBuffer());
}

/** PNGs go through pngjs, because a canvas would drop the low half of 16 bits. */
async function decode(file) {
  const bytes = new Uint8Array(await file.arrayBuffer());
  if (bytes[0] === 0x89) return decodePng(png.PNG, bytes);
  const bitmap = await createImageBitmap(file, { colorSpaceConversion: "none" }).catch(() => {
    throw new Error("this page reads PNG and JPEG images; use infer.py for DICOM and TIFF");
  });
  const context = new OffscreenCanvas(bitmap.width, bitmap.height).getContext("2d");
  context.drawImage(bitmap, 0, 0);
  return context.getImageData(0, 0, bitmap.width, bitmap.height);
}

async function open(files) {
  const { size } = model.description.preprocessing;
  const canvas = Object.assign($("canvas"), { width: size, height: size }); // which also clears it
  views = null;
  drafts = [];
  $("#indication").value = ""; // it was another patient's
  const seen = [];
  for (const file of files) seen.push(await model.see(await decode(file)));
  const rgba = Array.from(seen[0].pixels).flatMap((grey) => [grey, grey, grey, 255]);
  canvas.getContext("2d").putImageData(new ImageData(new Uint8ClampedArray(rgba), size), 0, 0);
  views = seen;
  await show();
}

/** Draft at the present weights, and mark the sentences that came with the last change. */
async function show() {
  const { report, sections, warnings, findings } = await model.draft(views, weights, $("#indication").value);
  if (report !== drafts[0]) drafts = [report, drafts[0] ?? report];
  const before = sentences(drafts[1]);
  const marked = (text) => sentences(text).flatMap((one) => [before.includes(one) ? one : element("mark", {}, one), " "]);
  const headed = ([name, text]) => element("p", {}, element("b", {}, `${name.toUpperCase()}: `), ...marked(text));
  $("#report").replaceChildren(...(sections ? Object.entries(sections).map(headed) : marked(report)));
  $("#warnings").replaceChildren(...warnings.map((warning) => element("li", {}, warning)));
  $("#error").hidden = true;
  $("#probabilities").hidden = !findings;
  const bar = ([name, value]) => row(name, element("progress", { value }), `${Math.round(100 * value)}%`);
  $("#findings").replaceChildren(...Object.entries(findings ?? {}).map(bar));
}

/** Give one objective this weight. The others share the rest as they did before. */
function steer(moved, weight) {
  const rest = weights.reduce((sum, other, i) => (i === moved ? sum : sum + other), 0);
  const share = (other) => (rest > 0 ? other / rest : 1 / (weights.length - 1));
  const steered = weights.map((other, i) => (i === moved ? weight : (1 - weight) * share(other)));
  weights = steered;
  steered.forEach((value, i) => {
    const [slider, shown] = $("#sliders").children[i].children;
    slider.value = value;
    shown.value = value.toFixed(2);
  });
  enqueue(() => views && weights === steered && show()); // a position that was passed meanwhile is skipped
}

$("#notice").textContent = NOTICE;
addEventListener("dragover", (event) => event.preventDefault());
addEventListener("drop", (event) => event.preventDefault()); // or the browser would open the file in place of the page

enqueue(async () => {
  ort.env.wasm.proxy = true; // in a worker, so that the sliders move while the model runs
  model = await Model.load(ort, read);
  const { id, objectives, indication } = model.description;
  $("#model").textContent = id;
  weights = objectives.map(() => 1 / objectives.length);
  objectives.forEach((name, i) => {
    const slider = element("input", { type: "range", max: 1, step: 0.05, disabled: objectives.length === 1 });
    slider.value = weights[i];
    slider.oninput = () => steer(i, slider.valueAsNumber);
    $("#sliders").append(row(TITLES[name] ?? name, slider, weights[i].toFixed(2)));
  });

  $("#reason").hidden = !indication;
  $("#indication").onchange = () => enqueue(() => views && show());

  const take = ([...files]) => files.length && enqueue(() => open(files));
  Object.assign($("#file"), { disabled: false, onchange: (event) => take(event.target.files) });
  addEventListener("drop", ({ dataTransfer: { files } }) => {
    if (files.length) $("#file").files = files; // so that the name on show is this image's
    take(files);
  });
  await open([new Blob([await read("test_input.png")])]);
});
