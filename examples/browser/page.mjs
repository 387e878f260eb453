// The page's state and what it shows. worker.mjs does the work. `make page` serves both.
import { headlines, NOTICE } from "../host.mjs";

const $ = (selector) => document.querySelector(selector);
const element = (tag, properties, ...children) => {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
};
const sentences = (text) => text.split(/(?<=\.) /).filter(Boolean);

const AIMS = [ // what an objective's end of a slider means to a reader
  [/^(bleu\d|rouge_l)$/, "Usual wording, fewer false alarms"],
  [/^((abnormal_|detail_)?f1|recall)$/, "Fewer missed findings"],
  [/^precision$/, "Fewer false alarms"],
  [/^radcliq$/, "Fewer errors overall"],
];
const DENIES = /\b(?:no|not|without|negative|free|normal|clear|intact|unremarkable)\b/i;

let description, weights;
let study = null; // the last one chosen: its files and what is allowed, and then its pixels and its last two reports
let hovered, focused; // what the mouse and the focus are on: its findings, and their maps' layers
let busy = true; // the worker takes one job at a time, and its first is to load the model
let stale = false; // something has changed since the worker was last asked

// A worker that starts from a blob is held to the page's content security policy.
const source = new Blob([`import "${new URL("worker.mjs", import.meta.url)}";`], { type: "text/javascript" });
const worker = new Worker(URL.createObjectURL(source), { type: "module" });

function ask(...job) {
  return new Promise((resolve, reject) => {
    worker.onmessage = ({ data }) => ("error" in data ? reject(Object.assign(new Error(data.error), data)) : resolve(data.result));
    worker.onerror = () => reject(new Error("the page's scripts do not load; serve it with: make page"));
    worker.postMessage(job);
  });
}

/** Bring the page up to date. A file or a position that is superseded meanwhile is skipped. */
async function refresh() {
  stale = true;
  if (busy) return;
  setBusy(true);
  while (stale) {
    stale = false;
    const asked = study;
    try {
      asked.pixels ??= await ask("see", asked.files);
      if (asked !== study) continue;
      paint($("#picture"), Array.from(asked.pixels, (grey) => [grey, grey, grey, 255]));
      const draft = await ask("draft", weights, $("#indication").value, asked.allow);
      if (asked === study) show(draft);
    } catch (error) {
      if (asked === study) fail(error);
    }
  }
  setBusy(false);
}

function setBusy(value) {
  $("main").ariaBusy = busy = value;
  $("#status").textContent = busy ? "Working…" : "";
}

/** Nothing of the last study stays beside a new one, not even for a moment. */
function open(files, name, allow = []) {
  $("#indication").value = ""; // it was another patient's
  study = { files, allow, reports: [] };
  $("#name").textContent = name;
  paint($("#picture"), [[0, 0, 0, 255]]);
  clear();
  refresh();
}

function clear() {
  for (const part of ["#urgent", "#report", "#undecided", "#warnings", "#findings"]) $(part).replaceChildren();
  $("#probabilities").hidden = $("#error").hidden = $("#anyway").hidden = true;
  hovered = focused = null;
  overlay();
}

function fail(error) {
  clear();
  const allow = () => (study.allow.push(...error.codes), refresh());
  Object.assign($("#anyway"), { hidden: !error.codes, onclick: allow });
  Object.assign($("#error"), { hidden: false, textContent: error.message }).scrollIntoView({ block: "center" });
}

/** Fill a canvas with a square of RGBA pixels. */
function paint(canvas, pixels) {
  canvas.width = canvas.height = Math.sqrt(pixels.length);
  canvas.getContext("2d").putImageData(new ImageData(new Uint8ClampedArray(pixels.flat()), canvas.width), 0, 0);
}

/** Show a draft, and mark the sentences that came with the last change. */
function show(draft) {
  const { report, sections, warnings, findings = {}, maps } = draft;
  clear();
  if (report !== study.reports[0]) study.reports = [report, study.reports[0] ?? report];
  const stating = sentences(report).filter((text) => !DENIES.test(text)).join(" ");
  // An older export has no calls. Any map peaks somewhere, so what is not stated gets none.
  const stated = draft.stated ?? Object.keys(findings).filter((name) => maps && mentions(stating, name));
  const percent = (name) => Math.round(100 * findings[name]);
  const mapped = stated.filter((name) => maps && percent(name) > 0);

  const pointable = (made, names, text) => {
    if (!names.length) return made;
    const own = { names, layers: names.flatMap((name) => sidesOf(name, text).map((side) => layer(maps[name], side))) };
    made.onmouseenter = () => overlay((hovered = own));
    made.onmouseleave = () => overlay((hovered = null));
    made.onfocus = () => overlay((focused = own));
    made.onblur = () => overlay((focused = null));
    return Object.assign(made, { tabIndex: 0 });
  };
  const sentence = (text) => {
    const made = element(sentences(study.reports[1]).includes(text) ? "span" : "mark", {}, text);
    return [pointable(made, mapped.filter((name) => !DENIES.test(text) && mentions(text, name)), text), " "];
  };
  const marked = (text) => sentences(text).flatMap(sentence);
  const headed = ([name, text]) => element("p", {}, element("b", {}, `${name.toUpperCase()}: `), ...marked(text));
  $("#report").append(...(sections ? Object.entries(sections).map(headed) : marked(report)));
  for (const [part, line] of Object.entries(headlines(draft))) $(`#${part}`).textContent = line;
  $("#warnings").append(...warnings.map((warning) => element("li", {}, warning)));

  for (const [name, value] of Object.entries(findings)) {
    const call = ["possible", "stated", "undecided"].find((kind) => draft[kind]?.includes(name));
    const tags = [call, draft.urgent.includes(name) && "urgent"].filter(Boolean);
    const title = element("span", {}, name, ...tags.map((tag) => element("small", { className: tag }, tag)));
    const bar = [element("progress", { value, ariaLabel: name }), element("output", {}, `${percent(name)}%`)];
    const row = element("div", { className: "row" }, title, ...bar);
    $("#findings").append(pointable(row, mapped.includes(name) ? [name] : [], stating));
    $("#probabilities").hidden = false;
  }
}

function mentions(text, name) {
  return new RegExp(`\\b(?:${description.phrases[description.observations.indexOf(name)]})\\b`, "i").test(text);
}

/** The sides that a text gives a finding. In a sentence with several findings, its own clause comes first. */
function sidesOf(name, text) {
  const sides = (part) => part.toLowerCase().replace(/\b(?:bilateral|bibas|both)\w*/g, "left right").match(/\b(?:left|right)\b/g);
  const said = sentences(text).flatMap((sentence) => {
    const shared = description.observations.filter((one) => mentions(sentence, one)).length > 1;
    const clauses = shared ? sentence.split(/[,;]| and | with /) : [sentence];
    return clauses.filter((clause) => mentions(clause, name)).flatMap((clause) => sides(clause) ?? sides(sentence) ?? []);
  });
  return said.length ? [...new Set(said)] : ["anywhere"];
}

/** Lay maps over the picture: those last pointed at, or else those that the mouse or the focus is still on. */
function overlay(latest) {
  const { names = [], layers = [] } = latest ?? hovered ?? focused ?? {};
  $("#shown").textContent = names.length ? `Map of ${names.join(" and ")}` : "";
  $("#maps").replaceChildren(...layers);
}

/** A map as odds relative to its peak. The patient's left is the picture's right. */
function layer(map, side) {
  const width = Math.sqrt(map.length), middle = (width - 1) / 2;
  const isInside = (i) => ({ left: i % width >= middle, right: i % width <= middle, anywhere: true })[side];
  const peak = Math.max(...map.filter((_, i) => isInside(i)));
  const canvas = element("canvas", { className: side });
  paint(canvas, map.map((value, i) => [255, 140, 0, isInside(i) ? 128 * Math.exp(value - peak) : 0]));
  return canvas;
}

/** Give one objective this weight. The others share the rest as they did before. */
function steer(moved, weight) {
  const rest = weights.reduce((sum, other, i) => (i === moved ? sum : sum + other), 0);
  const share = (other) => (rest > 0 ? other / rest : 1 / (weights.length - 1));
  weights = weights.map((other, i) => (i === moved ? weight : (1 - weight) * share(other)));
  showWeights();
  refresh();
}

function showWeights() {
  for (const input of $("#sliders").querySelectorAll("input")) input.value = weights[input.dataset.objective];
  $("#weights").value = description.objectives.map((name, i) => `${name}=${weights[i].toFixed(2)}`).join(", ");
}

/** Two objectives are the ends of one slider. More have one each. */
function sliders(objectives) {
  const aims = objectives.map((name) => AIMS.find(([pattern]) => pattern.test(name))?.[1] ?? name);
  const made = aims.map((aim, i) => {
    const input = element("input", { type: "range", max: 1, step: 0.05, oninput: () => steer(i, input.valueAsNumber) });
    input.dataset.objective = i;
    return element("label", {}, input, element("span", {}, aims.length === 2 ? aims[0] : "No weight"), element("span", {}, aim));
  });
  return aims.length > 2 ? made : made.slice(1);
}

function take([...files]) {
  if (files.length) open(files, files.map((file) => file.name).join(", "));
  $("#file").value = ""; // or a file of the same name could not be chosen again
}

$("#notice").textContent = NOTICE;
$("#file").onchange = (event) => take(event.target.files);
$("#indication").onchange = refresh;
addEventListener("dragover", (event) => event.preventDefault());
addEventListener("drop", (event) => {
  event.preventDefault(); // or the browser would open the file in place of the page
  if (!$("#file").disabled) take(event.dataTransfer.files);
});

try {
  const loaded = await ask("load");
  const { id, objectives, indication, maps, views } = (description = loaded.description);
  $("#model").textContent = id;
  $("#reason").hidden = !indication;
  $("#two").hidden = views < 2;
  $("#about-maps").hidden = !maps;
  weights = objectives.map(() => 1 / objectives.length);
  $("#sliders").append(...sliders(objectives));
  showWeights();
  busy = false;
  if (study) refresh(); // it was chosen while the model loaded
  else open([loaded.sample], "Sample (a drawing)", ["foreign-image"]);
} catch (error) {
  setBusy(false);
  $("#file").disabled = true;
  fail(error);
}
